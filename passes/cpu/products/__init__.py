"""Matrix products on a CPU: the layout of their operands, and the microkernel."""
