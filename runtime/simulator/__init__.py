"""Runs Ascend kernels on NumPy, and estimates their time."""
