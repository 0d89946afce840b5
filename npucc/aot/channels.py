"""What calibration keeps of the values that one weight multiplies."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_ROWS_A_CALL, _MOST_ROWS, _FEWEST_ROWS = 32, 256, 32
_EVEN_CREST = 3.3  # the largest element of a rotated row, over their root mean square
_ROTATED_PEAK = 1 / 8  # what a rotation leaves of an outlier
_MOST_LOSS = 3.0  # how many times coarser a row's levels may be for saving its rotation


@dataclass(frozen=True)
class Image:
    """The greatest magnitude in each input channel of a convolution."""

    ranges: torch.Tensor

    @staticmethod
    def of(image: torch.Tensor) -> Image:
        return Image(image.abs().amax([0, *range(2, image.ndim)]).float())

    def joined(self, other: Image | Rows) -> Image:
        """Nothing is known of a weight that is used in several shapes."""
        if not isinstance(other, Image) or other.ranges.shape != self.ranges.shape:
            return Image(torch.zeros(0))
        return Image(self.ranges.maximum(other.ranges))

    @property
    def statistics(self) -> torch.Tensor | None:
        return self.ranges if self.ranges.any() else None


@dataclass(frozen=True)
class Rows:
    """For each input channel of a matrix product, the `sums` of its values to the powers 0 to 2."""

    sums: torch.Tensor
    some: torch.Tensor
    """A few of the rows themselves."""

    @staticmethod
    def of(values: torch.Tensor) -> Rows:
        rows = values.reshape(-1, values.shape[-1]).double()
        sums = [torch.full_like(rows[0], len(rows)), rows.sum(0), rows.square().sum(0)]
        return Rows(torch.stack(sums), rows[:: -(-len(rows) // _ROWS_A_CALL)].float())

    def joined(self, other: Image | Rows) -> Rows:
        if not isinstance(other, Rows) or other.sums.shape != self.sums.shape:
            return Rows(torch.zeros(3, 0), torch.zeros(0, 0))
        return Rows(self.sums + other.sums, torch.cat([self.some, other.some])[:_MOST_ROWS])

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
