"""`TransferQueueClient`, which has both the blocking and the async calls."""

from tqasync.integrations.transfer_queue.client import TransferQueueClient

AsyncTransferQueueClient = TransferQueueClient
