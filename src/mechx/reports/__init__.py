"""Pages that need the model to run: the explorer with its examples, and the one-page report."""
