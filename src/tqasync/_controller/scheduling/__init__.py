"""Schedules streams: who consumes a task, and which rows make each step."""
