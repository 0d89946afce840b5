"""From tiled kernels to the instructions of the Ascend 910B, and on to HIVM."""
