"""Helpers for tasks, threads, cancellation and retries."""
