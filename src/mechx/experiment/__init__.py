"""Configs: the calls of the Python interface, as data."""
