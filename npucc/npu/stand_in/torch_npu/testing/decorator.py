"""Makes one test for each dtype."""

from collections.abc import Callable
from functools import partialmethod
from inspect import signature
from typing import Any

import torch


def Dtypes(*dtypes: torch.dtype) -> Callable[[Any], Any]:
    def mark(test: Any) -> Any:
        test.dtypes = dtypes
        return test

    return mark


def instantiate_tests(case: type) -> type:
    for name, test in list(vars(case).items()):
        if hasattr(test, "dtypes"):
            device = {"device": "npu"} if "device" in signature(test).parameters else {}
            for dtype in test.dtypes:
                variant = f"{name}_{str(dtype).removeprefix('torch.')}"
                setattr(case, variant, partialmethod(test, dtype=dtype, **device))
            delattr(case, name)
    return case
