"""How scalar ops are spelled in MLIR's `arith` and `math` dialects, on scalars and on vectors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from torch_mlir import ir
from torch_mlir.dialects.arith import CmpFPredicate, CmpIPredicate

from npucc.dialects import scalar
from npucc.dialects.attributes import integer
from npucc.dialects.dtypes import DType
from npucc.dialects.scalar import Scalar

# Each op's name for floats, then for integers and bools.
_NAMES = {
    "add": ("arith.addf", "arith.addi"),
    "sub": ("arith.subf", "arith.subi"),
    "mul": ("arith.mulf", "arith.muli"),
    "div": ("arith.divf", "arith.divsi"),
    "rem": ("arith.remf", "arith.remsi"),
    "max": ("arith.maximumf", "arith.maxsi"),
    "min": ("arith.minimumf", "arith.minsi"),
    "abs": ("math.absf", "math.absi"),
    "neg": ("arith.negf", None),
    "fma": ("math.fma", None),
    "and": (None, "arith.andi"),
    "or": (None, "arith.ori"),
    "xor": (None, "arith.xori"),
    "shl": (None, "arith.shli"),
    "shr": (None, "arith.shrsi"),
    "select": ("arith.select", "arith.select"),
    "bitcast": ("arith.bitcast", "arith.bitcast"),
    **{name: (f"math.{name}", None) for name in scalar.FLOAT_FUNCTIONS},
    "round": ("math.roundeven", None),
    "pow": ("math.powf", None),
    **dict.fromkeys(scalar.COMPARISONS, ("arith.cmpf", "arith.cmpi")),
}
_PREDICATES = {
    "eq": (CmpFPredicate.OEQ, CmpIPredicate.eq),
    "ne": (CmpFPredicate.UNE, CmpIPredicate.ne),
    "lt": (CmpFPredicate.OLT, CmpIPredicate.slt),
    "le": (CmpFPredicate.OLE, CmpIPredicate.sle),
}
# What `canonicalize` makes of those when it moves a constant to the right, or folds a negation.
_MIRRORED: dict[tuple[str, int | None], str] = {
    ("arith.cmpf", int(CmpFPredicate.OGT)): "lt",
    ("arith.cmpf", int(CmpFPredicate.OGE)): "le",
    ("arith.cmpi", int(CmpIPredicate.sgt)): "lt",
    ("arith.cmpi", int(CmpIPredicate.sge)): "le",
}
_CASTS = ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "fptosi")


def spell(node: Scalar) -> tuple[str, dict[str, ir.Attribute]]:
    """The name and attributes of the op that computes `node` from its arguments."""
    source = node.args[-1].dtype
    if node.op == "cast":
        return f"arith.{_cast_name(source, node.dtype)}", {}
    if (name := _NAMES[node.op][not source.is_float]) is None:
        raise ValueError(f"{node.op} is not defined on {source.value}")
    if node.op in _PREDICATES:
        return name, {"predicate": integer(int(_PREDICATES[node.op][not source.is_float]))}
    return name, {}


def constant(value: float, type_: ir.Type) -> ir.Attribute:
    floating = isinstance(type_, ir.FloatType)
    return ir.FloatAttr.get(type_, value) if floating else ir.IntegerAttr.get(type_, int(value))


def recognize(op: ir.Operation, dtype: DType, args: Sequence[Scalar]) -> Scalar:
    """The scalar that an `arith` or `math` op with a result of `dtype` computes."""
    if op.name == "arith.constant":
        return scalar.const(op.attributes["value"].value, dtype)
    predicate = op.attributes["predicate"].value if "cmp" in op.name else None
    if (op.name, predicate) in _MIRRORED:
        return scalar.apply(_MIRRORED[op.name, predicate], *reversed(args))
    match _meanings().get((op.name, predicate)):
        case None:
            raise ValueError(f"'{op.name}' is not one of the scalar ops that a body may hold")
        case "cast":
            return args[0].cast(dtype)
        case "bitcast":
            return args[0].bitcast(dtype)
        case "select":
            return scalar.select(*args)
        case meaning:
            return scalar.apply(meaning, *args)


@cache
def _meanings() -> dict[tuple[str | None, int | None], str]:
    meanings: dict[tuple[str | None, int | None], str]
    meanings = {(f"arith.{name}", None): "cast" for name in _CASTS}
    for op, names in _NAMES.items():
        for name, predicate in zip(names, _PREDICATES.get(op, (None, None)), strict=True):
            meanings[name, None if predicate is None else int(predicate)] = op
    return meanings


def _cast_name(source: DType, target: DType) -> str:
    if source is DType.BOOL:
        return "uitofp" if target.is_float else "extui"
    if source.is_float != target.is_float:
        return "fptosi" if source.is_float else "sitofp"
    if source.is_float:
        return "extf" if target.bits > source.bits else "truncf"
    return "extsi" if target.bits > source.bits else "trunci"
