"""Skips tests that need several cards."""

import unittest
from collections.abc import Callable
from typing import Any

from npucc.npu import module as npu


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[..., Any]:
    enough = npu.device_count() >= npu_number_needed
    return unittest.skipUnless(enough, f"needs {npu_number_needed} devices")
