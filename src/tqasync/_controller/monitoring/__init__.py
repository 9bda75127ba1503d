"""Measures waits and rates, and finds from them what holds the queue up.

Nothing here is a fact, and no handler depends on it. It sets no timer: the seconds in which nothing
happened are accounted for by the next event, or the next request for a status.
"""
