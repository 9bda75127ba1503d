"""Blobs in a folder: on a local or mounted disk, in S3, or on any shared fsspec file system."""

from tqasync.backends.fsspec._factory import open_fsspec

__all__ = ["open_fsspec"]
