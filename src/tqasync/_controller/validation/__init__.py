"""Turns away the messages that make no sense or pass a limit, before the rules act on them.

Applying a fact must not fail half-way, so the rules take for granted whatever is checked here.
"""

from tqasync._controller.validation.validator import RequestValidator

__all__ = ["RequestValidator"]
