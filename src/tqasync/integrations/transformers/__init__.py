"""Hugging Face's `Trainer` on a shard or a stream. Needs the `transformers` extra.

See docs/frameworks.md#hugging-face-trainer.
"""

from tqasync.integrations.transformers._arguments import stream_arguments
from tqasync.integrations.transformers._trainer import StreamingTrainer

__all__ = ["StreamingTrainer", "stream_arguments"]
