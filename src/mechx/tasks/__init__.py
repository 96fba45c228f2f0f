"""Behaviours to explain, as pairs of prompts, and the metrics that measure them."""

from mechx.tasks.builtin import greater_than, induction, ioi

__all__ = ["greater_than", "induction", "ioi"]
