"""Which parts of the input caused an output."""
