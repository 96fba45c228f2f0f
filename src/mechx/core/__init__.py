"""The model wrapper, hooks, sites, batching and results that every method stands on."""
