"""The `npu` and `npu_tile` MLIR dialects, their Python mirrors, and the target descriptions."""
