"""The size against which each element's error is judged.

An element that is near zero by cancellation carries the rounding of its neighbours, so its own
magnitude is not enough. But a mask, a huge column or a loud row must not hide errors elsewhere. So
each element belongs to several groups (its row, column, channel... and the values of its own order
of magnitude), and the quietest of them sets its scale.
"""

import itertools

import numpy as np
import torch

_LEAST_SIGNAL = 4  # a value that is mostly rounding tells nothing about its neighbours
_GAP = 64  # sorted magnitudes that jump by this factor are of another order
_FEWEST_OF_AN_ORDER = 3  # fewer could lie below a gap by chance
_FEWEST_IN_A_SLICE = 4
_LOWEST_RANK = 7  # the median of a short slice is too often small by chance

_NOISE_QUANTILE = 0.9
_MARGIN = 12  # the largest of millions of rounding errors, over that quantile of them
_OWN_MARGIN = 4  # an element may be rounded the other way
_CROWD_MARGIN, _FEWEST_IN_A_CROWD = 4, 32
_FORMULA_MARGIN, _MOST_UNITS = 1000, 32


class Scales:
    """From the magnitudes of eager's values, and from the rounding `noise` in each.

    `sizes` are each magnitude plus the typical one around it. `allowances` are the errors that
    rounding explains, and `rounding` is the usual noise, relative to the sizes.
    """

    def __init__(self, magnitudes: np.ndarray, noise: np.ndarray, dtype: torch.finfo) -> None:
        telling = np.where(magnitudes > _LEAST_SIGNAL * noise, magnitudes, 0)
        telling = telling if telling.any() else magnitudes
        orders, typical, largest = _orders(telling, np.maximum(magnitudes, noise))
        for axis in _sliced_axes(telling):
            medians = _distinct_medians(_slices(telling, axis))
            np.minimum(typical, _along(medians, axis, telling.ndim), out=typical)
        typical = np.maximum(typical, dtype.smallest_normal)
        self.sizes = np.minimum(magnitudes + typical, np.finfo(np.float64).max)

        self._orders, self._is_relu_zero = orders, (noise == 0) & (magnitudes == 0)
        self._levels = self._usual(noise, fewest=1)
        self.rounding, usual = float(self._levels.min()), self._levels * self.sizes
        # Where eager cancels, as in GELU's tail, another formula may cancel far worse. That is
        # still rounding while it is a few units in the last place of the values that cancelled.
        unit = min(dtype.eps, torch.finfo(torch.float32).eps) * largest
        self._cancelled = np.minimum(_FORMULA_MARGIN * np.maximum(usual, noise), _MOST_UNITS * unit)
        self.allowances = np.maximum.reduce([_MARGIN * usual, _OWN_MARGIN * noise, self._cancelled])

    def relative_error(self, errors: np.ndarray, tolerance: float) -> float:
        """The worst of each element's and each group's. It is `tolerance` at the very limit.

        One element may be far out by chance, but a whole channel may not.
        """
        single = errors / (self.sizes + self.allowances / tolerance)
        usual = self._usual(np.maximum(errors - self._cancelled, 0), _FEWEST_IN_A_CROWD)
        steady = usual / (1 + _CROWD_MARGIN * self._levels / tolerance)
        return float(max(single.max(), steady.max()))

    def _usual(self, errors: np.ndarray, fewest: int) -> np.ndarray:
        """For each element, the usual relative error in the worst of its groups."""
        relative = np.where(self._is_relu_zero, np.nan, errors / self.sizes)
        levels = np.zeros_like(relative)
        for order in range(self._orders.max() + 1):
            if (members := self._orders == order).any():
                levels[members] = _quantiles(relative[members][None], fewest)
        for axis in _sliced_axes(relative):
            usual = _quantiles(_slices(relative, axis), max(fewest, _FEWEST_IN_A_SLICE))
            np.maximum(levels, _along(usual, axis, relative.ndim), out=levels)
        if relative.ndim > 2:  # a token of a batch, whose noise a norm scales together
            rows = _quantiles(relative.reshape(-1, relative.shape[-1]), _FEWEST_IN_A_CROWD)
            np.maximum(levels, rows.reshape(*relative.shape[:-1], 1), out=levels)
        return levels


def _orders(telling: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each value: which order of `telling` it is of, and that order's median and largest."""
    distinct = np.unique(telling[telling > 0])
    if not distinct.size:
        return np.zeros(values.shape, int), np.zeros_like(values), np.zeros_like(values)
    starts = np.flatnonzero(distinct[1:] / _GAP > distinct[:-1]) + 1
    starts = starts[starts >= _FEWEST_OF_AN_ORDER]
    first, stop = np.array(list(itertools.pairwise([0, *starts, distinct.size]))).T
    medians, largest = distinct[(first + stop - 1) // 2], distinct[stop - 1]
    # Zeros go with the ordinary values, rather than with a mask or with a dead channel.
    ordinary = np.abs(np.log(medians)).argmin()
    bounds = np.maximum(distinct[starts] / _GAP, distinct[starts - 1])
    orders = np.where(values > 0, np.searchsorted(bounds, values), ordinary)
    # One or two values are a mask's, such as -1e9, and say nothing about the zeros among them.
    limits = np.where(stop - first >= _FEWEST_OF_AN_ORDER, np.inf, 1.0)
    return orders, np.minimum(medians, limits)[orders], np.minimum(largest, limits)[orders]


def _distinct_medians(rows: np.ndarray) -> np.ndarray:
    """The median of each row's distinct values above zero, or infinity if it has too few."""
    ordered = np.sort(rows)
    ranks = np.cumsum(np.diff(ordered, prepend=0) > 0, axis=1, dtype=np.int32)
    counts = ranks[:, -1]
    chosen = np.maximum(counts // 2, np.minimum(counts - 1, _LOWEST_RANK))
    values = ordered[np.arange(len(ordered)), np.argmax(ranks > chosen[:, None], axis=1)]
    return np.where(counts >= _FEWEST_IN_A_SLICE, values, np.inf)


def _quantiles(rows: np.ndarray, fewest: int) -> np.ndarray:
    """Of what is not NaN in each row, or zero if it has too few."""
    counts = np.count_nonzero(~np.isnan(rows), axis=1)
    values = np.sort(rows)[np.arange(len(rows)), ((counts - 1) * _NOISE_QUANTILE).astype(int)]
    return np.where(counts >= fewest, values, 0)


def _sliced_axes(values: np.ndarray) -> list[int]:
    """Those that cut it into several slices of some length."""
    longest = values.size // _FEWEST_IN_A_SLICE
    return [axis for axis, size in enumerate(values.shape) if 1 < size <= longest]


def _slices(values: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def _along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return values.reshape([-1 if each == axis else 1 for each in range(rank)])
