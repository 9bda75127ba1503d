"""tqasync on a Ray cluster. Needs the `ray` extra."""

__all__: list[str] = []
