"""Turns away the messages that make no sense or pass a limit, before the rules act on them.

Applying a fact must not fail half-way, so the rules take for granted whatever is checked here.
"""

from tqasync.controller.vetting.door import Door

__all__ = ["Door"]
