"""The two contracts that plugins implement: `Storage` and `Sampler`, and their abilities."""

from tqasync.protocols._sampler import Ids, Request, Rows, Sampler, SamplerFactory, Selection
from tqasync.protocols._storage import (
    Read,
    Site,
    Span,
    Storage,
    StorageFactory,
    SupportsChecks,
    SupportsGetNow,
    SupportsLocalUnits,
    SupportsPutNow,
    SupportsPutUndo,
    SupportsSharedBlobs,
    SupportsUnitRefresh,
    SupportsViews,
    View,
)

__all__ = [
    "Ids",
    "Read",
    "Request",
    "Rows",
    "Sampler",
    "SamplerFactory",
    "Selection",
    "Site",
    "Span",
    "Storage",
    "StorageFactory",
    "SupportsChecks",
    "SupportsGetNow",
    "SupportsLocalUnits",
    "SupportsPutNow",
    "SupportsPutUndo",
    "SupportsSharedBlobs",
    "SupportsUnitRefresh",
    "SupportsViews",
    "View",
]
