"""Which instructions the vector unit has for which element types."""

from npucc.dialects.ascend.chip import BLOCK

FLOAT = frozenset({"f32"})
INTEGERS = frozenset({"i32", "i64"})
NUMBERS = FLOAT | INTEGERS
BITS = INTEGERS | {"i1"}

HALF = frozenset({"f16"})
"""Has only the arithmetic that gives what computing in f32 and rounding to f16 would."""

UNARY = {"abs": FLOAT | HALF, "exp": FLOAT, "ln": FLOAT, "sqrt": FLOAT, "not": BITS}

BINARY = {
    "add": NUMBERS | HALF,
    "sub": NUMBERS | HALF,
    "mul": NUMBERS | HALF,
    "div": FLOAT | {"i64"},
    "mod": INTEGERS,
    "max": NUMBERS | HALF,
    "min": NUMBERS | HALF,
    "and": BITS,
    "or": BITS,
    "shl": INTEGERS,
    "shr": INTEGERS,
}

VECTORS_ONLY = frozenset({"and", "or"})
"""Binary instructions that take no scalar operand. The others take one on the right."""

COMPARE = {"eq": FLOAT | {"i32"}, "lt": FLOAT, "le": FLOAT, "gt": FLOAT, "ge": FLOAT}

REDUCE = {"sum": NUMBERS, "prod": NUMBERS, "max": NUMBERS, "min": NUMBERS}

SCAN = {"sum": NUMBERS, "prod": NUMBERS}

GATHER = frozenset({"f32", "i32"})

TRANSPOSE = frozenset({"f32", "i32", "f16", "bf16"})

SORT = FLOAT

SORT_RUN = 32
"""The elements that are sorted at once, before such runs are merged four at a time."""

MOST_REPEATS = 255
"""Of one instruction."""

MATMUL = {"f32": "f32", "f16": "f32", "bf16": "f32", "i8": "i32"}
"""What the cube multiplies, and the type of the sums."""

BIAS = {"f32": {"f32", "f16"}, "i32": {"i32"}}
"""What sums may start from."""

FIXPIPE = {"f32": {"f32", "f16", "bf16"}, "i32": {"i32"}}
"""What sums may be stored as. Narrower integers need a scale that Huawei's library never sets."""

_TO_INTEGRAL = frozenset({"rint", "floor", "ceil", "trunc"})
_NEAREST = frozenset({"rint"})
_WRAP = frozenset({"wrap"})

CAST = {
    ("f32", "f32"): _TO_INTEGRAL,
    ("f32", "i32"): _TO_INTEGRAL,
    ("f32", "i64"): _TO_INTEGRAL,
    ("f32", "f16"): _NEAREST,
    ("f32", "bf16"): _NEAREST,
    ("f16", "f32"): _NEAREST,
    ("f16", "i8"): _NEAREST,
    ("f16", "ui8"): _NEAREST,
    ("bf16", "f32"): _NEAREST,
    ("i8", "f16"): _NEAREST,
    ("ui8", "f16"): _NEAREST,
    ("i16", "f32"): _NEAREST,
    ("i32", "f32"): _NEAREST,
    ("i32", "i64"): _NEAREST,
    ("i32", "i16"): _WRAP,
    ("i64", "f32"): _NEAREST,
    ("i64", "i32"): _WRAP,
}
"""The rounding modes of each conversion. All but `wrap` saturate when the result is an integer."""

ELEMENT_BITS = {
    "i1": 1,
    "i8": 8,
    "ui8": 8,
    "i16": 16,
    "f16": 16,
    "bf16": 16,
    "i32": 32,
    "f32": 32,
    "i64": 64,
}


def per_block(element: str) -> int:
    return 8 * BLOCK // ELEMENT_BITS[element]


def runs_as_scalar_loop(function: str, element: str, scalar_operand: bool = False) -> bool:
    """Whether Huawei's compiler turns this arithmetic into a loop on the scalar unit."""
    if function in ("shl", "shr") and not scalar_operand:
        return True
    return function == "mod" or (element == "i64" and function not in ("and", "or", "not"))
