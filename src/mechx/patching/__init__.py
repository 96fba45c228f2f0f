"""Patching sites from one run into another, and reading the residual stream."""
