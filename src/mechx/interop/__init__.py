"""Exchange with TransformerLens, EAP-IG and the MIB benchmark."""
