"""Kernels in the Ascend 910B's own instructions, and the facts about the chip they rest on."""
