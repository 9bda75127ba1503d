"""Reads the changes that docs/frameworks.md tells a user to make."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"


def changed_code(heading: str) -> str:
    """The code of the diff under this heading, as it is after the change."""
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    (diff,) = re.findall(r"^```diff\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    return "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-"))
