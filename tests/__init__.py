"""A regular package, or the `tests` that TransferQueue installs would be imported in its place."""
