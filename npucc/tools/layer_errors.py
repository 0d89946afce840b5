"""Judges a program of reduced precision, and finds the error that each of its layers adds.

A layer is what lies between values that the program keeps in memory. Eager computes each from the
program's own values, so that no layer answers for the errors of those before it.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from npucc.capture import nodes
from npucc.runtime.artifact import CompiledMethod
from npucc.tensors import Tensors
from npucc.tools.comparison import TOLERANCES, Comparison, LayerError, compare
from npucc.tools.reference import Reference
from npucc.tools.rounding_noise import NoisyRun, rounds

_MARGIN = 3  # how many times the simulated error a whole tensor may have
_SLICE_MARGIN, _FEWEST_IN_A_SLICE = 6, 16
_LEAST_NOISE = 1e-30  # under which scales are no longer normal numbers


class LayerErrors:
    """`held` has what the program kept of eager's values: for some, only the levels."""

    def __init__(
        self, method: CompiledMethod, reference: Reference, held: Mapping[Node, torch.Tensor]
    ) -> None:
        self._method, self._reference, self._held = method, reference, dict(held)
        self._steps: dict[Node, torch.Tensor] = {}
        exact = self._run(noisy=False, forced=True)
        noisy = self._run(noisy=True, forced=True)
        self.comparisons = {
            node: compare_roughly(node.name, self._held[node], value, None, noisy[node])
            for node, value in exact.items()
            if node in held
        }
        self.noisy = self._run(noisy=True, forced=False)
        """For each value, another that is as far from eager's as the program's should be."""
        for node, comparison in self.comparisons.items():
            if comparison.passed and not held[node].is_floating_point() and node not in self._steps:
                self.noisy[node] = held[node]  # such as the index of a greatest value that moved

    def ranked(self) -> Iterator[LayerError]:
        """Those that round anything, or that are wrong. The largest error comes first."""
        listed = set[tuple[Node, ...]]()
        for node, found in sorted(self.comparisons.items(), key=lambda x: -x[1].relative_error):
            own = self._rounding_ops(node)
            if (own and own not in listed) or not found.passed:
                listed.add(own)
                names = (nodes.module_path(each) or each.name for each in own or [node])
                yield LayerError(tuple(dict.fromkeys(names)), found)

    def _rounding_ops(self, last: Node) -> tuple[Node, ...]:
        """A narrow value that no product of its own makes belongs to the layer before it."""
        seen, pending, borders = {last}, [last], set[Node]()
        while pending:
            before = set(pending.pop().all_input_nodes) - seen
            seen |= before
            borders |= before & self._held.keys()
            pending += before - borders
        own = set(filter(rounds, seen - borders))
        if not own and last in self._steps:
            own = {op for x in borders - self._steps.keys() for op in self._rounding_ops(x)}
        return tuple(sorted(own))

    def _run(self, noisy: bool, forced: bool) -> dict[Node, torch.Tensor]:
        reference, found = self._reference, dict[Node, torch.Tensor]()

        def watch(node: Node, value: Any) -> Any:
            if node not in reference.values:
                return value
            found[node] = value
            if not forced or node not in self._held:
                return value
            if not noisy and self._held[node].dtype != value.dtype:
                self._held[node], self._steps[node] = _restored(self._held[node], value)
            ours = torch.empty_like(value).copy_(self._held[node])
            if noisy and node in self._steps:  # another reader may have had it before its rounding
                found[node], ours = (run.shaken(x, self._steps[node]) for x in (value, ours))
            return ours

        precision = self._method.precision if noisy else None
        run = NoisyRun(reference.weights, precision, self._method.kept_modules, watch)
        run.run(reference.module, reference.inputs)
        return found


def _restored(held: torch.Tensor, exact: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What a narrow tensor stands for, and the steps between the values that it can hold.

    The scales of bytes are folded into other constants, so each channel's is found by a fit. A
    wrong one then shows in the layer that reads them. Clipping counts as error, but is no fault.
    """
    if held.is_floating_point():
        return held.to(exact.dtype), held.abs().float() * torch.finfo(held.dtype).eps
    others = [0, *range(2, exact.ndim)]
    finite = exact.isfinite().flatten(1).all(1).view(-1, *[1] * (exact.ndim - 1))
    mean = functools.partial(torch.nanmean, dim=others, keepdim=True)
    levels, values = (x.double().where(finite, math.nan) for x in (held, exact))
    is_lowest = (levels == 1) | (levels == -128)
    is_clipped = (levels >= 255) | (levels.abs() == 127) | (is_lowest & (values < 0))
    fitted, values = (x.where(~is_clipped, math.nan) for x in (levels, values))
    levels, fitted = levels - mean(fitted), fitted - mean(fitted)
    steps = (mean(fitted * values) / mean(fitted * fitted)).nan_to_num(0, 0, 0)
    restored = levels * steps + mean(values)
    restored = restored.where(restored.isfinite(), exact)  # there was nothing to fit
    return restored.to(exact.dtype), steps.where(
        ~is_clipped, (restored - exact).abs() + steps
    ).float()


def compare_roughly(
    name: str, got: Any, expected: Any, tolerance: float | None, noisy: torch.Tensor | None
) -> Comparison:
    """By root mean squares, of the whole and of each slice, against those of `noisy`'s errors.

    A `tolerance` bounds the whole's relative error instead. What is not finite must stay so.
    """
    got = Tensors().from_numpy(got) if isinstance(got, np.ndarray) else got
    forms = {
        (x.dtype, x.shape) if isinstance(x, torch.Tensor) else None for x in (got, expected, noisy)
    }
    if noisy is None or len(forms) > 1 or not expected.numel():
        return compare(name, got, expected, tolerance)
    if not expected.is_floating_point():
        wrong, usual = (float((x != expected).double().mean()) for x in (got, noisy))
        return Comparison(
            name, float((got.double() - expected.double()).abs().max()), wrong, _MARGIN * usual
        )
    is_finite = got.isfinite()
    lost = expected.isfinite() & noisy.isfinite() & ~is_finite
    if (lost | (is_finite & ~expected.isfinite())).any():
        return Comparison.mismatch(name)
    counted, exact = is_finite & noisy.isfinite(), expected.double()
    values, errors, noise = (x.where(counted, 0) for x in (exact, got - exact, noisy - exact))
    size = max(float(_typical(values)), _LEAST_NOISE)
    relative, largest = float(_typical(errors)) / size, float(errors.abs().max())
    if tolerance is None:
        floor = TOLERANCES[expected.dtype] * size
        usual = max(float(_typical(noise)), floor / _MARGIN)
        tolerance = _MARGIN * usual / size
        for dims in _slicings(errors):
            allowed = _SLICE_MARGIN * _typical(noise, dims).clamp(min=usual)
            if (excess := float((_typical(errors, dims) / allowed).max())) > 1:
                tolerance = min(tolerance, relative / excess)
    return Comparison(name, largest, relative, tolerance)


def _typical(values: torch.Tensor, dims: list[int] | None = None) -> torch.Tensor:
    return values.square().mean(dims).sqrt()


def _slicings(values: torch.Tensor) -> list[list[int]]:
    """The dims within a row, and within a slice of each dim."""
    dims = range(values.ndim)
    found = [[*dims[-1:]], *([other for other in dims if other != dim] for dim in dims)]
    return [x for x in found if math.prod(values.shape[dim] for dim in x) >= _FEWEST_IN_A_SLICE]
