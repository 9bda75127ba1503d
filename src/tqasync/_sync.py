"""The former path of `tqasync.sync.Queue`."""

from tqasync.sync import Queue as Queue
