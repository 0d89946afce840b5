"""Passes on one kernel, up to and including tiling."""
