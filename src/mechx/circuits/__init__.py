"""Which parts of the model: the graph, the masked-edge engine, searches and evidence."""
