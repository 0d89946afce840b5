"""The stand-in for torch_npu. See test_npu_device.py."""

import math
import unittest

import numpy as np
import pytest
import torch

from npucc.npu.stand_in import torch_npu
from npucc.npu.stand_in.torch_npu.testing import common_utils, decorator, testcase

CASE = testcase.TestCase()


def test_one_wrong_element_in_many_fails():
    right = np.ones(100_000, np.float32)
    wrong = right.copy()
    wrong[77_777] = 1.001
    with pytest.raises(AssertionError, match=r"1 of 100000 elements differ.*77777"):
        CASE.assertRtolEqual(right, wrong)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (torch.ones(2), torch.ones(2, 1)),
        (torch.ones(2), torch.ones(2).half()),
        (torch.tensor([math.nan]), torch.tensor([1.0])),
        (torch.tensor([math.inf]), torch.tensor([1.0])),
        (torch.tensor([math.inf]), torch.tensor([-math.inf])),
        (np.array([0], np.uint8), np.array([255], np.uint8)),
        (np.array([1_000_000]), np.array([1_000_001])),
        ([torch.ones(1)], [torch.ones(1), torch.ones(1)]),
    ],
)
def test_differences_fail(x, y):
    with pytest.raises(AssertionError):
        CASE.assertRtolEqual(x, y)


def test_what_is_close_passes():
    x = torch.tensor([math.nan, math.inf, 0, 1000])
    CASE.assertRtolEqual(x.npu(), x + torch.tensor([0, 0, 5e-5, 0.05]))
    CASE.assertEqual({"sum": x[2:].npu(), "name": "a"}, {"name": "a", "sum": [0, 1000]})
    with pytest.raises(AssertionError):
        CASE.assertEqual(x, x + 1e-3)


def test_common_tensors_hold_the_same_values():
    here, there = common_utils.create_common_tensor([np.int32, -1, [50]], 3, 6)
    assert there.is_npu and there.tolist() == here.tolist() and set(here.tolist()) == {3, 4, 5}


def test_decorators_choose_tests():
    seen = []

    @decorator.instantiate_tests
    class Case(testcase.TestCase):
        @decorator.Dtypes(torch.half, torch.int8)
        def test_each(self, device, dtype):
            seen.append((device, dtype))

        @common_utils.SupportedDevices(["Ascend910B"])
        def test_this_chip(self):
            seen.append("910B")

        @common_utils.SupportedDevices(["Ascend310P"])
        def test_another_chip(self):
            seen.append("310P")

    unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(unittest.TestResult())
    assert seen == [("npu", torch.half), ("npu", torch.int8), "910B"]


def test_a_missing_op_is_named():
    with pytest.raises(AttributeError, match="stand-in for torch_npu has no 'npu_nms'"):
        _ = torch_npu.npu_nms


def test_the_common_calls_of_torch_npu(monkeypatch):
    monkeypatch.setenv("NPUCC_TARGET", "ascend910b4")
    npu = torch_npu.npu
    chip = npu.get_device_properties(0)
    assert (chip.name, chip.cube_core_num, chip.vector_core_num) == ("Ascend910B4", 20, 40)
    start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
    with npu.device("npu:0"), npu.stream(npu.Stream()):
        start.record()
        npu.empty_cache()
        end.record()
    npu.synchronize()
    assert npu is torch.npu and start.elapsed_time(end) >= 0
