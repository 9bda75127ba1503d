"""The built-in samplers, one file each, and the packing of a step into ranks and micro-batches."""
