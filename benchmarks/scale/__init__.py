"""Measure whether one controller's costs stay flat as a job grows, and what holds others up."""
