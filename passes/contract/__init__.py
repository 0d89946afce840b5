"""Matrix products and convolutions on a CPU: layouts, packing, tile sizes and microkernels."""
