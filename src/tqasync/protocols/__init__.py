"""The two contracts that plugins implement: `Storage` and `Sampler`."""

from tqasync.protocols._sampler import Ids, Request, Rows, Sampler, SamplerFactory, Selection
from tqasync.protocols._storage import Read, Site, Storage, StorageFactory
from tqasync.protocols._storage import Span as Span

__all__ = [
    "Ids",
    "Read",
    "Request",
    "Rows",
    "Sampler",
    "SamplerFactory",
    "Selection",
    "Site",
    "Storage",
    "StorageFactory",
]
