"""A card's private memory formats change no value, so here every tensor stays in `ND`."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from .registry import npu_op


class Format(IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    FRACTAL_NZ = 29
    NCDHW = 30


@npu_op
def npu_format_cast(input: Tensor, acl_format: int) -> Tensor:
    return input


def npu_format_cast_(input: Tensor, acl_format: int) -> Tensor:
    return input


def get_npu_format(input: Tensor) -> Format:
    return Format.ND


def empty_with_format(*args: Any, acl_format: int = Format.ND, **options: Any) -> Tensor:
    return torch.empty(*args, **options)


@npu_op
def npu_dtype_cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.to(dtype)
