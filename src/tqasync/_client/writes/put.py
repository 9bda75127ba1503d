"""The former home of `_client.put`, until its importers have moved."""

from tqasync._client.put import Group, put

__all__ = ["Group", "put"]
