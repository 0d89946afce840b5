"""The base class of torch_npu's tests. Unlike theirs, its comparisons excuse no element."""

import random
import unittest
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

SEED = 666
np.random.seed(SEED)  # only once, so that a script may choose its own

_NUMERIC = torch.Tensor | np.ndarray | np.generic | Number


def run_tests() -> None:
    unittest.main()


class TestCase(unittest.TestCase):
    precision = 1e-5

    def setUp(self) -> None:
        torch.manual_seed(SEED)
        random.seed(SEED)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Shapes, dtypes and all elements agree. For floats above 1 the bound is relative."""
        for first, second in self._pairs(x, y):
            a, b = _as_tensor(first), _as_tensor(second)
            a = a.to(b.dtype) if auto_trans_dtype else a
            super().assertEqual((a.shape, a.dtype), (b.shape, b.dtype), message)
            bound = prec16 if a.dtype in (torch.float16, torch.bfloat16) else prec
            is_exact = not (a.is_floating_point() or a.is_complex())
            a, b = _widen(a), _widen(b)
            scale = 1 if is_exact else torch.maximum(a.abs(), b.abs()).clamp(min=1)
            self._assert_within(a, b, bound * scale, message)

    def assertEqual(
        self, x: Any, y: Any, prec: float | str | None = None, message: str | None = None
    ) -> None:
        """Numbers, arrays and tensors agree within the absolute bound, and the rest exactly."""
        if isinstance(prec, str):
            prec, message = None, prec
        for first, second in self._pairs(x, y):
            if not (isinstance(first, _NUMERIC) and isinstance(second, _NUMERIC)):
                super().assertEqual(first, second, message)
                continue
            a, b = _widen(_as_tensor(first)), _widen(_as_tensor(second))
            if isinstance(first, Number) or isinstance(second, Number):
                a, b = a.flatten(), b.flatten()
            super().assertEqual(a.shape, b.shape, message)
            self._assert_within(a, b, self.precision if prec is None else prec, message)

    def _pairs(self, x: Any, y: Any) -> Iterator[tuple[Any, Any]]:
        """The leaves of two nests of containers, side by side."""
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(x.keys(), y.keys())
            x, y = list(x.values()), [y[key] for key in x]
        sequences = [isinstance(side, list | tuple) for side in (x, y)]
        if any(sequences) and all(isinstance(s, list | tuple | _NUMERIC) for s in (x, y)):
            super().assertEqual(len(x), len(y))
            for first, second in zip(x, y):
                yield from self._pairs(first, second)
        else:
            yield x, y

    def _assert_within(
        self, a: torch.Tensor, b: torch.Tensor, bound: torch.Tensor | float, message: str | None
    ) -> None:
        distance = (a - b).abs()
        close = distance.isfinite() & (distance >= 0) & (distance <= bound)
        wrong = ~(close | (a == b) | (a.isnan() & b.isnan()))
        if wrong.any():
            where = tuple(wrong.nonzero()[0].tolist())
            self.fail(
                f"{int(wrong.sum())} of {wrong.numel()} elements differ, the first at {where}: "
                f"{a[where].item()} and {b[where].item()}" + (f" ({message})" if message else "")
            )


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    return torch.from_numpy(np.array(value, order="C"))


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    """To a dtype whose differences do not wrap. int64 stays, since float64 would round it."""
    if tensor.dtype == torch.int64:
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
