"""The size against which each element's error is judged.

An element that is near zero by cancellation carries the rounding of its neighbours, so its own
magnitude is not enough. But a mask, a huge column or a loud row must not hide errors elsewhere. So
each element belongs to several groups (its row, column, channel... and the values of its own order
of magnitude), and the quietest of them sets its scale.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

_LEAST_SIGNAL = 4  # a value that is mostly rounding tells nothing about its neighbours
_GAP = 64
"""Sorted magnitudes that jump by this factor are of another order."""
_FEWEST_OF_AN_ORDER = 3  # fewer could lie below a gap by chance
_FEWEST_IN_A_SLICE = 4
_LOWEST_RANK = 7  # the median of a short slice is too often small by chance

_MARGIN = 12  # the largest of millions of rounding errors, over their median
_OWN_MARGIN = 4  # an element may be rounded the other way
_FORMULA_MARGIN, _MOST_UNITS = 1000, 32


class Scales:
    """From the magnitudes of eager's values, and from the rounding `noise` in each.

    `sizes` are each magnitude plus the typical one around it. `allowances` are the errors that
    rounding explains, and `rounding` is the typical noise, relative to the sizes.
    """

    def __init__(self, magnitudes: np.ndarray, noise: np.ndarray, dtype: torch.finfo) -> None:
        telling = np.where(magnitudes > _LEAST_SIGNAL * noise, magnitudes, 0)
        telling = telling if telling.any() else magnitudes
        typical, largest = np.zeros((2, *telling.shape))
        for members, median, most in _orders(telling):
            typical[members], largest[members] = median, most
        for axis in _sliced_axes(telling):
            medians = _typical(np.sort(_slices(telling, axis)))
            np.minimum(typical, _along(medians, axis, telling.ndim), out=typical)
        typical = np.maximum(typical, dtype.smallest_normal)
        self.sizes = np.minimum(magnitudes + typical, np.finfo(np.float64).max)

        levels = _noise_levels(noise / self.sizes, magnitudes)
        self.rounding, usual = float(levels.min()), levels * self.sizes
        # Where eager cancels, as in GELU's tail, another formula may cancel far worse. That is
        # still rounding while it is a few units in the last place of the values that cancelled.
        unit = min(dtype.eps, torch.finfo(torch.float32).eps) * largest
        cancelled = np.minimum(_FORMULA_MARGIN * np.maximum(usual, noise), _MOST_UNITS * unit)
        self.allowances = np.maximum.reduce([_MARGIN * usual, _OWN_MARGIN * noise, cancelled])


def _noise_levels(noise: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    """For each element, the median of `noise` in the noisiest of its groups."""
    noise = np.where((noise > 0) | (magnitudes > 0), noise, np.nan)  # a ReLU's zeros say nothing
    levels = np.zeros_like(noise)
    for members, _, _ in _orders(magnitudes):
        levels[members] = _medians(noise[members][None], fewest=1)
    for axis in _sliced_axes(noise):
        medians = _medians(_slices(noise, axis), _FEWEST_IN_A_SLICE)
        np.maximum(levels, _along(medians, axis, noise.ndim), out=levels)
    return levels


def _orders(magnitudes: np.ndarray) -> Iterator[tuple[np.ndarray, float, float]]:
    """The elements of each order of magnitude, and their distinct values' median and largest."""
    distinct = np.unique(magnitudes[magnitudes > 0])
    if not distinct.size:
        yield magnitudes == 0, 0.0, 0.0
        return
    starts = [0]
    for start in np.flatnonzero(distinct[1:] / _GAP > distinct[:-1]) + 1:
        if start >= _FEWEST_OF_AN_ORDER:
            starts.append(start)
    for start, stop in itertools.pairwise([*starts, distinct.size]):
        members = (magnitudes >= (start and distinct[start])) & (magnitudes <= distinct[stop - 1])
        median, most = distinct[(start + stop - 1) // 2], distinct[stop - 1]
        # One or two values are a mask's, such as -1e9, and say nothing about the zeros among them.
        bound = np.inf if stop - start >= _FEWEST_OF_AN_ORDER else 1.0
        yield members, min(median, bound), min(most, bound)


def _typical(ordered: np.ndarray) -> np.ndarray:
    """The median of each sorted row's distinct values above zero; infinite if it has too few."""
    ranks = np.cumsum(np.diff(ordered, prepend=0) > 0, axis=1, dtype=np.int32)
    counts = ranks[:, -1]
    chosen = np.maximum(counts // 2, np.minimum(counts - 1, _LOWEST_RANK))
    values = ordered[np.arange(len(ordered)), np.argmax(ranks > chosen[:, None], axis=1)]
    return np.where(counts >= _FEWEST_IN_A_SLICE, values, np.inf)


def _medians(rows: np.ndarray, fewest: int) -> np.ndarray:
    """Of the numbers in each row, or zero if it has too few."""
    counts = np.count_nonzero(~np.isnan(rows), axis=1)
    values = np.sort(rows)[np.arange(len(rows)), (counts - 1) // 2]
    return np.where(counts >= fewest, values, 0)


def _sliced_axes(values: np.ndarray) -> list[int]:
    """Those that cut it into several slices of some length."""
    longest = values.size // _FEWEST_IN_A_SLICE
    return [axis for axis, size in enumerate(values.shape) if 1 < size <= longest]


def _slices(values: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def _along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return values.reshape([-1 if each == axis else 1 for each in range(rank)])
