"""Between the types that memory holds and the three that the vector unit computes in."""

from npucc.dialects.dtypes import DType
from npucc.passes.ascend.builder import STORED_AS
from npucc.passes.ascend.frame import WIDER, Frame, Lanes, Value

COMPUTED_AS = {DType.BOOL: "i1", DType.I32: "i32", DType.I64: "i64", DType.F32: "f32"}

# The chip has few conversions, so small integers go by way of floats, which hold them exactly.
_WIDER = WIDER | {"f32": "i32"}
_NARROWER = {"i32": "f32", "f32": "f16"}


def held_as(dtype: DType) -> str:
    """The type of a computed tensor in the unified buffer. A mask cannot be moved, so it is f32."""
    return "f32" if dtype is DType.BOOL else COMPUTED_AS[dtype.compute]


def widened(frame: Frame, lanes: Lanes, dtype: DType) -> Lanes:
    if lanes.element == held_as(dtype):
        return lanes
    while lanes.element != held_as(dtype):
        lanes = frame.cast(lanes, _WIDER.get(lanes.element, "i64"))
    if dtype in (DType.U16, DType.U32):
        return frame.binary("and", lanes, int(dtype.highest))
    return lanes


def narrowed(frame: Frame, value: Value, dtype: DType) -> Value:
    """`value` as memory holds it. An integer must be in the range of `dtype` already."""
    stored = STORED_AS[dtype]
    if stored in ("i16", "i32") and value.element != stored:
        return frame.cast(value, stored, "wrap")
    while value.element != stored:
        step = _NARROWER.get(value.element, stored) if dtype.bytes == 1 else stored
        value = frame.cast(value, step)
    return value
