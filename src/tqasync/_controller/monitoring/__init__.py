"""Measures waits and rates, and tells from them what holds the queue up.

Nothing here is a fact, and the rules never depend on it. It sets no timer: the seconds in which
nothing happened are accounted for by the next event, or the next question.
"""

from tqasync._controller.monitoring.monitor import Monitor

__all__ = ["Monitor"]
