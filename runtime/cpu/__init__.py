"""Loads native kernels into this process and runs a whole graph of them in one call."""
