"""The calls that users start from: `open`, `connect`, `Queue` and `DatasetManager`."""
