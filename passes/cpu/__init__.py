"""From tile kernels to native vector code."""
