"""Runs a whole graph of native kernels in one call."""
