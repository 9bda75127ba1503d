"""Numbers and names as people read them."""


def show_window(seconds: float) -> str:
    return "the last minute" if seconds >= 59.5 else f"the last {max(seconds, 1):.0f} s"


def show_rate(rate: float) -> str:
    if rate >= 100 or not rate:
        return f"{rate:,.0f}"
    return f"{rate:.1f}" if rate >= 1 else f"{rate:.2f}"


def show_duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def printable(text: str) -> str:
    """With escapes in place of what a terminal would obey."""
    return "".join(it if it.isprintable() else repr(it)[1:-1] for it in text)
