"""The former home of two errors."""

from tqasync._controller.validation import malformed as malformed
from tqasync._controller.validation import oversized_tags as oversized_tags
