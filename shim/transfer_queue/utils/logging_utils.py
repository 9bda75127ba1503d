"""Loggers that follow TQ_LOGGING_LEVEL."""

import logging
import os


def get_logger(name: str | None, default_level: str = "WARNING") -> logging.Logger:
    """A logger that prints even in a Ray worker, where nothing has configured logging."""
    logger = logging.getLogger(name)
    logger.setLevel(os.environ.get("TQ_LOGGING_LEVEL", default_level))
    if not logger.hasHandlers():
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    return logger
