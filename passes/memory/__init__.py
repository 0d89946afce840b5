"""Decides what lives in global memory, and where."""
