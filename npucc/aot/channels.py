"""What calibration keeps of the values that one weight multiplies."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_LOUD, _HEADROOM = 0.9, 1.5  # a quantile of the channels' peaks, and a factor above it
_WIDEST_BALANCE, _LEAST_RANGE = 256, 1e-30
_ROWS_A_CALL, _MOST_ROWS, _FEWEST_ROWS = 32, 256, 32
_EVEN_CREST = 3.3  # the largest element of a rotated row, over their root mean square
_ROTATED_PEAK = 1 / 8  # what a rotation leaves of an outlier
_MOST_LOSS = 3.0  # how many times coarser a row's levels may be for saving its rotation


@dataclass(frozen=True)
class ImageInput:
    """For each input channel of a convolution, its greatest magnitude and the sum of its values."""

    peaks: torch.Tensor
    sums: torch.Tensor
    count: int

    @staticmethod
    def of(image: torch.Tensor) -> ImageInput:
        others = [0, *range(2, image.ndim)]
        sums = image.sum(others, dtype=torch.float64)
        return ImageInput(image.abs().amax(others).float(), sums, image.numel() // len(sums))

    def joined(self, other: ImageInput | MatrixInput) -> ImageInput:
        """Nothing is known of a weight that is used in several shapes."""
        if not isinstance(other, ImageInput) or other.peaks.shape != self.peaks.shape:
            return ImageInput(torch.zeros(0), torch.zeros(0), 0)
        peaks = self.peaks.maximum(other.peaks)
        return ImageInput(peaks, self.sums + other.sums, self.count + other.count)

    @property
    def statistics(self) -> torch.Tensor | None:
        """Means, and the ranges to round to. Each is halfway, by ratio, to the greatest peak.

        A channel that the samples left quiet may not be so for other inputs, so none counts as
        quieter than the usual loud ones. Only outliers then have ranges of their own.
        """
        top = float(self.peaks.max()) if self.count else 0.0
        if top < _LEAST_RANGE:
            return None
        usual = max(float(self.peaks.quantile(_LOUD)) * _HEADROOM, top / _WIDEST_BALANCE)
        ranges = (self.peaks.clamp(min=min(usual, top)) / top).sqrt() * top
        return torch.stack([(self.sums / self.count).float(), ranges])


@dataclass(frozen=True)
class MatrixInput:
    """For each input channel of a matrix product, the `sums` of its values to the powers 0 to 2."""

    sums: torch.Tensor
    some: torch.Tensor
    """A few of the rows themselves."""

    @staticmethod
    def of(values: torch.Tensor) -> MatrixInput:
        rows = values.reshape(-1, values.shape[-1]).double()
        sums = [torch.full_like(rows[0], len(rows)), rows.sum(0), rows.square().sum(0)]
        return MatrixInput(torch.stack(sums), rows[:: -(-len(rows) // _ROWS_A_CALL)].float())

    def joined(self, other: ImageInput | MatrixInput) -> MatrixInput:
        if not isinstance(other, MatrixInput) or other.sums.shape != self.sums.shape:
            return MatrixInput(torch.zeros(3, 0), torch.zeros(0, 0))
        return MatrixInput(self.sums + other.sums, torch.cat([self.some, other.some])[:_MOST_ROWS])

    @property
    def statistics(self) -> torch.Tensor | None:
        """Means and standard deviations, if evening the channels with them does nearly as well as
        a rotation. It does not where the outliers move from one channel to another.
        """
        if len(self.some) < _FEWEST_ROWS:
            return None
        mean, square = self.sums[1:] / self.sums[0]
        spread = (square - mean.square()).clamp(min=0).sqrt()
        factors = spread.clamp(min=spread.square().mean().sqrt().item() / 16).sqrt()
        evened = ((self.some - mean) / factors).abs().amax(1) * factors.square().mean().sqrt()
        rows = self.some.double()
        typical, peak = rows.square().mean(1).sqrt(), rows.abs().amax(1)
        rotated = torch.maximum(typical * _EVEN_CREST, peak * _ROTATED_PEAK)
        loss = (evened / rotated)[rotated > 0].square().mean().sqrt()
        return torch.stack([mean, spread]).float() if loss <= _MOST_LOSS else None
