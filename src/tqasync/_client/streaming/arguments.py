"""The names of `options` that the loader imports from here."""

from tqasync._client.streaming.options import DatasetArguments as DatasetArguments
from tqasync._client.streaming.options import lists_keywords as lists_keywords
