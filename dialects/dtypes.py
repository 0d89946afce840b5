"""Element types. Tensors may hold any of them; scalars have only the five compute types."""

from __future__ import annotations

from enum import Enum


class DType(Enum):
    """Each value is the name that torch and NumPy use."""

    BOOL = "bool"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"

    def __init__(self, spelling: str) -> None:
        self.bits = int(spelling.lstrip("abfilnotu") or 8)
        self.bytes = self.bits // 8
        self.is_float = "float" in spelling
        self.is_integer = "int" in spelling
        self.is_unsigned = spelling.startswith("u")

    __hash__ = object.__hash__  # an enum's own is written in Python, and every scalar needs it

    def __repr__(self) -> str:
        return self.name.lower()

    @property
    def compute(self) -> DType:
        """The type that reading such an element gives. A u64 keeps its bits in an i64."""
        if self.is_float:
            return DType.F64 if self is DType.F64 else DType.F32
        if self.is_integer:
            return DType.I64 if self.bits + self.is_unsigned > 32 else DType.I32
        return self

    def wrap(self, value: int) -> int:
        """The number that an integer type holds for `value`."""
        return (value - int(self.lowest)) % 2**self.bits + int(self.lowest)

    @property
    def lowest(self) -> float:
        if self.is_float:
            return -float("inf")
        return -(2 ** (self.bits - 1)) if self.is_integer and not self.is_unsigned else 0

    @property
    def highest(self) -> float:
        if self.is_float:
            return float("inf")
        return self.lowest + 2**self.bits - 1 if self.is_integer else 1
