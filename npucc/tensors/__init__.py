"""Torch tensors as memory that kernels read and write. This needs neither MLIR nor Dynamo."""

from npucc.tensors.arrays import Tensors, dtype_name

__all__ = ["Tensors", "dtype_name"]
