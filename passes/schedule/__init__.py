"""Chooses each kernel's tiles from the target's data, and applies them."""
