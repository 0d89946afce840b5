"""The stand-in for torch_npu. See test_npu_device.py."""

import math
import unittest
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
import torch
import torch_npu
import torchair
from torch_npu.testing import common_utils, decorator, testcase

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


def test_streams_nest_and_belong_to_their_thread():
    main, side = torch.npu.current_stream(), torch.npu.Stream("npu:0", priority=-1)
    with torch.npu.stream(side), ThreadPoolExecutor(1) as pool:
        assert torch.npu.current_stream() == side != main == torch.npu.default_stream()
        assert pool.submit(torch.npu.current_stream).result() == main
        with main:
            assert torch.npu.current_stream() == main
        torch.ones(1).npu().record_stream(side)
        main.wait_stream(side)
    assert torch.npu.current_stream() == main and isinstance(side.record_event(), torch.npu.Event)


def test_memory_statistics_follow_allocations():
    free, _ = torch.npu.mem_get_info()
    block = torch.ones(1000).npu()
    assert torch.npu.mem_get_info()[0] == free - block.nbytes
    del block
    peak = torch.npu.memory_stats()["allocated_bytes.all.peak"]
    assert f"{peak:,}" in torch.npu.memory_summary()
    torch.npu.reset_max_memory_allocated()
    assert torch.npu.max_memory_allocated() == torch.npu.memory_allocated() <= peak - 4000


def test_the_parts_of_the_device_module_import_under_both_names():
    assert import_module("torch_npu.npu.amp") is import_module("torch.npu.amp") is torch.npu.amp


def test_torchair_compiles_fused_ops_in_either_spelling():
    def block(x, gamma):
        y = torch.ops.npu.npu_rms_norm(x, gamma, epsilon=1e-5)[0]
        y = torch_npu.npu_fusion_attention(y, y, y, 2, "BSH", sink=None)[0]
        return torch.ops.npu.npu_swiglu.default(y)

    config = torchair.CompilerConfig()
    config.experimental_config.frozen_parameter = True
    backend = torchair.get_npu_backend(compiler_config=config)
    args = torch.randn(2, 3, 8), torch.randn(8)
    result = torch.compile(block, backend=backend, fullgraph=True)(*(x.npu() for x in args))
    torch.testing.assert_close(result.cpu(), block(*args))


def test_the_profiler_sees_ops_on_the_device():
    profiler, x = torch_npu.profiler, torch.ones(2).npu()
    config = profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1)
    with profiler.profile(
        activities=list(profiler.ProfilerActivity), experimental_config=config
    ) as p:
        x.view(1, 2)
    assert "aten::view" in {event.name for event in p.events()}


def test_a_fused_optimizer_clips_and_steps():
    weight = torch.zeros(2, requires_grad=True)
    weight.grad, optimizer = torch.tensor([3.0, 4]), torch_npu.optim.NpuFusedSGD([weight], lr=1)
    assert optimizer.clip_grad_norm_fused_(1) == 5
    optimizer.step()
    torch.testing.assert_close(weight, torch.tensor([-0.6, -0.8]))
