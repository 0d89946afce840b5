"""How far one result is from eager's, and the report that lists such distances."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from npucc.runtime.plan import Origin
from npucc.tensors import Tensors
from npucc.tools.tables import table

# Rounding accumulates over a whole model, so these are wider than one op's.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_NOISE = 1e-3  # a result that ought to be zero is allowed this much of the tolerance


@dataclass(frozen=True)
class Comparison:
    name: str
    absolute_error: float
    relative_error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.relative_error <= self.tolerance


def compare(name: str, got: Any, expected: Any, tolerance: float | None) -> Comparison:
    """Integers, NaN and infinities must match exactly, and so must shapes."""
    if not isinstance(expected, torch.Tensor):
        error = 0.0 if repr(got) == repr(expected) else math.inf
        return Comparison(name, error, error, 0.0)
    if not expected.is_floating_point():
        tolerance = 0.0
    elif tolerance is None:
        tolerance = TOLERANCES[expected.dtype]
    if isinstance(got, np.ndarray):
        got = Tensors().from_numpy(got)
    elif not isinstance(got, torch.Tensor) or got.dtype != expected.dtype:
        return Comparison(name, math.inf, math.inf, tolerance)
    if got.shape != expected.shape:
        return Comparison(name, math.inf, math.inf, tolerance)
    differs = (got != expected) & ~(got.isnan() & expected.isnan())
    if not differs.any():
        return Comparison(name, 0.0, 0.0, tolerance)
    errors = (got.double() - expected.double()).abs()[differs].nan_to_num(math.inf, math.inf)
    if not expected.is_floating_point():
        return Comparison(name, errors.max().item(), math.inf, tolerance)
    magnitudes = expected.double().abs().nan_to_num(0, 0)
    scales = magnitudes[differs] + _typical(magnitudes, expected.dtype)
    return Comparison(name, errors.max().item(), (errors / scales).max().item(), tolerance)


def _typical(magnitudes: torch.Tensor, dtype: torch.dtype) -> float:
    """The mean, but for the huge numbers that stand for infinity in masks."""
    ordinary = magnitudes[magnitudes < torch.finfo(dtype).max / 4]
    return max(ordinary.mean().nan_to_num(0).item(), _NOISE)


@dataclass(frozen=True)
class KernelComparison:
    """`comparison` is None for a kernel whose results, such as partial sums, eager never has."""

    kernel: str
    origin: Origin
    comparison: Comparison | None


@dataclass(frozen=True, repr=False)
class Report:
    outputs: Sequence[Comparison]
    kernels: Sequence[KernelComparison]

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)

    @property
    def first_failure(self) -> KernelComparison | None:
        """The earliest kernel with a result that is out of tolerance."""
        failures = (row for row in self.kernels if row.comparison and not row.comparison.passed)
        return next(failures, None)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        first, errors = self.first_failure, ["abs error", "rel error"]
        kernels = [
            [row.kernel, row.origin.op, row.origin.module, row.origin.source]
            + _cells(row.comparison, "<- first out of tolerance" if row is first else "differs")
            for row in self.kernels
        ]
        outputs = [[each.name, *_cells(each, "differs")] for each in self.outputs]
        verdict = "PASSED: matches eager" if self.passed else "FAILED: differs from eager"
        return "\n\n".join(
            [
                table(["kernel", "op", "module", "source", *errors, ""], kernels, errors),
                table(["result", *errors, ""], outputs, errors),
                verdict,
            ]
        )


def _cells(comparison: Comparison | None, complaint: str) -> list[str]:
    if comparison is None:
        return ["", "", "not in eager"]
    errors = [f"{error:.1e}" for error in (comparison.absolute_error, comparison.relative_error)]
    return [*errors, "ok" if comparison.passed else complaint]
