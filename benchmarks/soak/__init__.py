"""Run a mixed load for a long time, and judge whether any process or arena grows. It needs Linux.

The load is paced, and takes a fraction of one core. Every row must arrive once, unchanged.
"""
