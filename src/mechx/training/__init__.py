"""Which training examples caused an output: gradients, curvature, indexes and search."""
