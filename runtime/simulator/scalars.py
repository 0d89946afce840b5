"""What the scalar unit computes, and the attributes that an instruction takes."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from torch_mlir import ir

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.addf": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.mulf": operator.mul,
    "arith.floordivsi": operator.floordiv,
    "arith.minsi": min,
    "arith.maxsi": max,
    "arith.minimumf": np.minimum,
    "arith.maximumf": np.maximum,
    "arith.andi": operator.and_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.index_cast": int,
    "arith.sitofp": np.float32,
}

_PREDICATES = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def arithmetic_of(op: ir.OpView) -> Callable[..., Any] | None:
    if op.name == "arith.cmpi":
        return _PREDICATES[op.attributes["predicate"].value]
    return _ARITHMETIC.get(op.name)


def options_of(op: ir.OpView) -> dict[str, Any]:
    names = "function", "rounding", "dim", "transposed", "relu"
    return {name: _plain(op.attributes[name]) for name in names if name in op.attributes}


def _plain(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.UnitAttr):
        return True
    return list(map(_plain, attribute)) if isinstance(attribute, ir.ArrayAttr) else attribute.value
