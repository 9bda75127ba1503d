"""An example plugin: the backend `sqlite://`, and the samplers `highest` and `backwards`."""
