"""Validates messages: refuses those that are malformed or pass a limit, before a handler acts.

Applying a fact must not fail half-way, so handlers take for granted whatever is checked here.
"""
