"""How far one result is from eager's, and the report that lists such distances."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from npucc.runtime.plan import SourceOp
from npucc.tensors import Tensors
from npucc.tools.scales import Scales
from npucc.tools.tables import printable, table

# Rounding accumulates over a whole model, so these are wider than one op's. In 16 bits they are
# only two units in the last place, and eager's measured rounding accounts for the rest.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass(frozen=True)
class Comparison:
    """`rounding` is how far eager's own result typically is from the exact one, relatively."""

    name: str
    absolute_error: float
    relative_error: float
    tolerance: float
    rounding: float = 0.0

    @classmethod
    def mismatch(cls, name: str) -> "Comparison":
        return cls(name, math.inf, math.inf, 0.0)

    @property
    def passed(self) -> bool:
        return self.relative_error <= self.tolerance


def compare(
    name: str, got: Any, expected: Any, tolerance: float | None, noise: torch.Tensor | None = None
) -> Comparison:
    """Integers, NaN and infinities must match exactly, and so must shapes and dtypes.

    `noise` is each element's rounding error in `expected`.
    """
    if not isinstance(expected, torch.Tensor):
        is_same = repr(got) == repr(expected)
        return Comparison(name, 0.0, 0.0, 0.0) if is_same else Comparison.mismatch(name)
    if isinstance(got, np.ndarray):
        got = Tensors().from_numpy(got)
    if not isinstance(got, torch.Tensor) or (got.dtype, got.shape) != (
        expected.dtype,
        expected.shape,
    ):
        return Comparison.mismatch(name)
    default = TOLERANCES.get(expected.dtype, 0.0)
    tolerance = default if tolerance is None or not default else tolerance
    differs = (got != expected) & ~(got.isnan() & expected.isnan())
    if not differs.any():
        return Comparison(name, 0.0, 0.0, tolerance)
    errors = (got.double() - expected.double()).abs().nan_to_num(math.inf, math.inf)
    errors = errors.where(differs, 0)
    largest = errors.max().item()
    if not default or largest == math.inf:
        return Comparison(name, largest, math.inf, tolerance)
    magnitudes = _finite_magnitudes(expected)
    roundings = np.zeros_like(magnitudes)
    if noise is not None and noise.shape == expected.shape:
        roundings = _finite_magnitudes(noise)
    with np.errstate(over="ignore"):
        scales = Scales(magnitudes, roundings, torch.finfo(expected.dtype))
        relative = scales.relative_error(np.atleast_1d(errors.numpy()), max(tolerance, default))
    return Comparison(name, largest, relative, tolerance, scales.rounding)


def _finite_magnitudes(values: torch.Tensor) -> np.ndarray:
    return np.atleast_1d(values.double().abs().nan_to_num(0, 0).numpy())


@dataclass(frozen=True)
class KernelComparison:
    """`comparison` is None for a kernel whose results, such as partial sums, eager never has."""

    kernel: str
    origin: SourceOp
    comparison: Comparison | None


@dataclass(frozen=True)
class LayerError:
    """What reduced precision adds to the error in these modules, given the program's own inputs."""

    modules: tuple[str, ...]
    comparison: Comparison


@dataclass(frozen=True, repr=False)
class Report:
    """Only a program of reduced precision has `layers`. The one that adds most error is first."""

    outputs: Sequence[Comparison]
    kernels: Sequence[KernelComparison]
    notes: Sequence[str] = ()
    layers: Sequence[LayerError] = ()

    @property
    def passed(self) -> bool:
        return all(each.passed for each in (*self.outputs, *(x.comparison for x in self.layers)))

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
                *([self._ranking()] if self.layers else []),
                table(["result", *errors, ""], outputs, errors),
                *(f"note: {printable(note)}" for note in self.notes),
                verdict,
            ]
        )

    def _ranking(self) -> str:
        rows = [
            [", ".join(each.modules), f"{found.relative_error:.1e}", f"{found.tolerance:.1e}"]
            + ["ok" if found.passed else "more than its precision explains"]
            for each in self.layers
            for found in [each.comparison]
        ]
        return table(["layer", *(errors := ["error added", "allowed"]), ""], rows, errors)


def _cells(comparison: Comparison | None, complaint: str) -> list[str]:
    if comparison is None:
        return ["", "", "not in eager"]
    errors = [f"{error:.1e}" for error in (comparison.absolute_error, comparison.relative_error)]
    if comparison.passed and comparison.rounding > comparison.tolerance:
        return [*errors, f"ok, but eager's own rounding is {comparison.rounding:.0e}"]
    return [*errors, "ok" if comparison.passed else complaint]
