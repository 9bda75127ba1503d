"""`BatchMeta` and `KVBatchMeta`, which describe a batch."""

from tqasync.integrations.transfer_queue.keyed_meta import KVBatchMeta
from tqasync.integrations.transfer_queue.metadata import BatchMeta, extract_field_schema

__all__ = ["BatchMeta", "KVBatchMeta", "extract_field_schema"]
