"""Builds Ascend kernels for a card, and launches them on it."""
