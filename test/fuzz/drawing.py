"""Draws a case from a seed, one statement at a time, keeping those that eager accepts."""

import math
import random
import re
from dataclasses import dataclass, replace

from fuzz import reference
from fuzz.cases import DTYPES, Case, Input, names_in
from fuzz.expressions import (
    KINDS,
    attention,
    cached_attention,
    convolution,
    dequantized_product,
    join,
    near_attention,
    order,
    product,
    resample,
)
from npucc.dialects.dot_products import DOT_PRODUCTS

# Lanes and register blocks of each CPU, as settings that any host can run.
CPUS = ["cpu"] + [
    f"cpu,vector_bytes={width},registers={registers}"
    for width, registers in [(16, 16), (16, 32), (32, 16), (64, 32)]
]
# Plain code can stand in for a dot product that the host lacks.
UNITS = [f",{name}=1,plain_units=1" for name in DOT_PRODUCTS]
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130, 257, 1100]
_FOCUSES = {
    None: (KINDS, ""),
    "products": (
        KINDS + [product, convolution] * 14 + [attention, cached_attention, near_attention] * 5,
        "@|linear|conv|attention",
    ),
    "levels": (KINDS + [dequantized_product] * 40, r"\.repeat_interleave\(\d+, -1\)\["),
    "moves": (KINDS + [resample, resample, join] * 10, r"interpolate|pad|cat|bag|index_select"),
    "orders": (KINDS + [order] * 20, r"sort|topk|kth|median|\.mode|cumm|logcum|isin"),
}
_MOST_TRIES = 60
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Value:
    name: str
    dtype: str
    sizes: list[tuple[int, ...]]
    """For each dim, its size in each call."""

    @property
    def rank(self):
        return len(self.sizes)

    def __str__(self):
        return self.name


def draw_case(seed, simulator=False, focus=None):
    """With a `focus`, the program has a statement of that family."""
    source, (kinds, pattern) = random.Random(seed), _FOCUSES[focus]
    while True:
        case = _Draw(source, simulator, kinds).case()
        if re.search(pattern, case.source):
            return case


class _Draw:
    def __init__(self, source, simulator, kinds):
        self.source, self.simulator, self.kinds = source, simulator, kinds
        self.calls = 3 if self.chance(0.3) else 1
        self.most = self.pick(600, 6_000) if simulator else self.pick(2_000, 40_000, 300_000)
        self.inputs, self.values = [], []

    def case(self):
        threads, ahead_of_time = self.pick(1, 2, 2, 3, 5), self.chance(0.35)
        case = Case((), (), (), self._target(threads), threads, ahead_of_time, self.calls > 1)
        case = replace(case, gradients=not ahead_of_time and self.chance(0.25))
        sizes = [[self.most + 1]]
        while max(map(math.prod, zip(*sizes))) > self.most:
            sizes = [self.size() for _ in range(self.pick(1, 2, 2, 3, 3, 4, 4, 4, 5))]
        self.values.append(self.input(sizes))
        self.inputs[0] = replace(self.inputs[0], weight=False)
        case = replace(case, inputs=tuple(self.inputs), outputs=(self.values[0].name,))
        length = self.pick(1, 2, 2, 3, 3, 4, 5, 7)
        for _ in range(_MOST_TRIES):
            if len(case.lines) < length:
                case = self._extended(case)
        return case

    def _target(self, threads):
        if self.simulator:
            settings = self.pick("", "", ",scratchpad_bytes=16384", ",scratchpad_bytes=49152")
            return self.pick("ascend910b", "ascend910b", "ascend910b4") + settings
        cpu = self.pick(*CPUS) + self.pick("", self.pick(*UNITS))
        return f"{cpu},cores={threads}" + self.pick(
            "", ",farthest_bytes=256", ",scratchpad_bytes=16384"
        )

    def _extended(self, case):
        """`case` with one more statement, if eager takes the one that is drawn."""
        self.inputs, name = list(case.inputs), f"v{len(case.lines)}"
        x = self.values[-1] if self.chance(0.8) else self.value()
        line = f"{name} = {self.source.choice(self.kinds)(self, x)}"
        if "_(" in line and re.search("unfold|expand", case.source):
            return case  # torch leaves a write through a view that overlaps itself undefined
        if "pixel" in line and any(0 in sizes for sizes in x.sizes):
            return case  # eager gives an empty tensor back in its old shape
        if "group_norm" in line and case.gradients and any(0 in sizes for sizes in x.sizes):
            return case  # eager's gradient of the weight is NaN, for a sum of nothing
        used = [each for each in self.inputs if each in case.inputs or each.name in names_in(line)]
        kept = [v for v in case.outputs if case.lines and (v != x.name or self.chance(0.2))]
        longer = replace(case, inputs=tuple(used), lines=(*case.lines, line), outputs=(name, *kept))
        if any(math.prod(shape) > 2 * self.most for each in used for shape in each.shapes):
            return case
        if any(0 in each.below for each in used):
            return case  # no index is in range, though eager may not look at them
        if (results := reference.first_results(longer)) is None:
            return case
        ranks, dtype = {y.dim() for y in results}, _NAMES.get(results[0].dtype)
        if len(ranks) > 1 or max(ranks) > 5 or max(y.numel() for y in results) > 2 * self.most:
            return case
        if dtype is None or not all(y.isfinite().all() for y in results):
            return case
        self.values += [self._value(each) for each in used[len(case.inputs) :] if not each.below]
        self.values.append(Value(name, dtype, list(zip(*(y.shape for y in results)))))
        return longer

    def pick(self, *choices):
        return self.source.choice(choices)

    def chance(self, probability):
        return self.source.random() < probability

    def value(self):
        return self.source.choice(self.values)

    def dim(self, x):
        return self.source.randrange(max(1, x.rank))

    def dims(self, x):
        return sorted(self.order(max(1, x.rank))[: self.pick(1, 1, 2, 3)])

    def order(self, rank):
        return tuple(self.source.sample(range(rank), rank))

    def dtype(self):
        rare = ["i32", "i64", "i8", "u8", "b8"] + ["f64"] * (not self.simulator)
        return self.pick("f32", "f32", "f32", "f32", "f32", "f16", "bf16", self.pick(*rare))

    def size(self):
        """One for each call. A size that varies starts above one, or it would not be dynamic."""
        sizes = [0 if self.chance(0.02) else self.pick(*SIZES) for _ in range(self.calls)]
        varies = self.calls > 1 and self.chance(0.5)
        return (max(2, sizes[0]), *sizes[1:]) if varies else (sizes[0],) * self.calls

    def input(self, sizes, dtype=None, below=()):
        def each_call(size):
            return (size,) * self.calls if isinstance(size, int) else size

        shapes = tuple(zip(*map(each_call, sizes))) or ((),) * self.calls
        number = 1 + max((int(each.name[1:]) for each in self.inputs), default=-1)
        new = Input(
            f"x{number}",
            dtype or self.dtype(),
            shapes,
            order=self.order(len(sizes)) if self.chance(0.3) else (),
            gaps=tuple(dim for dim in range(len(sizes)) if self.chance(0.06)),
            below=each_call(below),
            weight=len(set(shapes)) == 1 and not below and self.chance(0.5),
        )
        self.inputs.append(new)
        return self._value(new)

    def _value(self, given):
        return Value(given.name, given.dtype, list(zip(*given.shapes)))
