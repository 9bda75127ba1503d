"""What fails in a server's task, or stops a controller, shows only in the log."""

import logging
from contextlib import contextmanager
from logging.handlers import BufferingHandler


@contextmanager
def no_errors_logged():
    handler, root = BufferingHandler(capacity=1 << 30), logging.getLogger()
    handler.setLevel(logging.ERROR)
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        assert not handler.buffer, logging.Formatter().format(handler.buffer[0])
