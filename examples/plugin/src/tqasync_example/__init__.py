"""An example plugin for tqasync: the backend `sqlite://` and the sampler `highest`."""
