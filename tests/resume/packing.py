"""A module that holds the state of a transform in another."""

REST = []
