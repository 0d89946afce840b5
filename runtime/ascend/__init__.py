"""Executors for Ascend kernels: the simulator and the card."""
