"""What Ascend kernels promise: little traffic, no scalar loops, any size, and clear errors."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from programs import assert_close, checked, compiled, noise

from npucc.passes.schedule import schedule
from npucc.passes.schedule.cycles import Tiling
from npucc.runtime.errors import KernelError, UnsupportedError
from npucc.tools.profiling import profile


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def traffic(program, *args):
    """Bytes moved, over those of reading the arguments and writing one result once."""
    moved = sum(launch.moved_bytes for launch in profile(program, args).launches)
    return moved / sum(tensor.nbytes for tensor in (*args, program(*args)))


VECTORIZED = {
    "layer_norm": (lambda x: F.layer_norm(x, (768,)), (400, 768)),
    "short_rows": (lambda x: x.softmax(1), (5000, 11)),
    "row_longer_than_a_tile": (lambda x: x.argmax(1), (48, 30_000)),
    "strided_window": (lambda x: F.max_pool2d(x, 3, 2, 1), (96, 28, 28)),
    "adaptive_window": (lambda x: F.adaptive_avg_pool1d(x, 6), (960, 23)),
    "count": (lambda x: (x > 0).sum(1), (100, 900)),
    "columns": (lambda x: x.var(0), (300, 2000)),
    "transpose": (lambda x: x.t().contiguous(), (300, 500)),
}


@pytest.mark.parametrize("name", VECTORIZED)
def test_memory_is_read_about_once_and_nothing_is_a_scalar_loop(name):
    function, shape = VECTORIZED[name]
    x = noise(*shape)
    program, verdicts = checked(function, x)
    assert traffic(program, x) < 1.2
    assert not any(verdict.has_scalar_loop for verdict in verdicts)


@pytest.mark.parametrize(("chip", "cores"), [("ascend910b", 48), ("ascend910b4", 40)])
def test_work_spreads_over_all_cores_in_double_buffered_tiles(chip, cores):
    program, _ = checked(torch.exp, noise(2_000_000), chip=chip)
    (kernel,) = program.plan.kernels
    tiles = math.ceil(2_000_000 / math.prod(kernel.properties["tile_sizes"]))
    assert math.ceil(tiles / kernel.properties["cores"]) == math.ceil(tiles / cores)  # rounds
    assert 0.9 * cores < kernel.properties["cores"] <= cores
    assert kernel.files["hivm.mlir"].count(b"hivm.multi_buffer") == 2


@pytest.mark.parametrize("scratchpad", [4096, 20_000])
def test_tiles_shrink_to_fit(scratchpad):
    def function(x):
        return F.avg_pool2d(x, 7, 2, 3).tanh().softmax(-1)

    program, _ = checked(function, noise(3, 30, 90), scratchpad=scratchpad)
    assert all(kernel.properties["scratch_bytes"] <= scratchpad for kernel in program.plan.kernels)


def test_scans_and_scatters_larger_than_the_scratchpad():
    def function(x, index):
        return x.cumsum(1), x.scatter_add(1, index, x[:, :1500])

    checked(function, noise(2, 3000), torch.randint(3000, (2, 1500)), scratchpad=16_384)


def test_one_dynamic_kernel_serves_sizes_far_from_the_example():
    def function(x, w):
        return F.layer_norm(x, x.shape[1:]).cumsum(1) @ w

    program, _ = checked(function, noise(20, 30), noise(30, 12), dynamic=True)
    for m, k, n in [(2, 2, 2), (3, 1500, 5), (700, 9, 300)]:
        args = noise(m, k), noise(k, n)
        assert_close(program(*args), function, args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("flips", [(), (0,), (1,), (0, 1)], ids=str)
def test_the_cube_multiplies_either_layout_without_copying(flips, dtype):
    args = [noise(2, 70, 600, dtype=dtype), noise(2, 600, 45, dtype=dtype)]
    args = [x.mT.contiguous().mT if n in flips else x for n, x in enumerate(args)]
    program, _ = checked(torch.bmm, *args)
    assert program.plan.kernels[0].properties["core_type"] == "cube"


@pytest.mark.parametrize(
    ("k", "n", "dtype", "dynamic"),
    [
        (128, 400, torch.float16, False),
        (128, 432, torch.bfloat16, False),
        (64, 400, torch.float32, False),
        (300, 464, torch.float16, True),
    ],
)
def test_a_ragged_transposed_tile_is_multiplied_whole(k, n, dtype, dynamic, monkeypatch):
    def forced(sketches, target, choose=schedule.choose):
        wide = any(sketch.product for sketch in sketches)
        return Tiling((128, 256), 0, resident=True) if wide else choose(sketches, target)

    monkeypatch.setattr(schedule, "choose", forced)
    x, w = (torch.randint(-1, 2, (rows, k)).to(dtype) for rows in (3072, n))
    program = compiled(lambda x, w: F.linear(x, w), x, w, dynamic=dynamic)
    assert program.plan.kernels[0].properties["tile_sizes"][1] == 256
    assert torch.equal(program(x, w).float(), x.float() @ w.float().T)


def test_every_byte_of_a_mask_but_zero_is_true():
    def function(mask, x, index):
        moved = (
            mask.t().contiguous(),
            mask[index],
            mask.flatten()[index],
            mask.scatter(0, index[None], mask),
        )
        counted = mask.sum(0), mask.cumsum(1), mask.all(1), mask[8:].any(0), mask.float()
        return torch.where(mask, x, 0), ~mask, mask ^ mask.t(), *counted, *(~each for each in moved)

    raw = torch.arange(256).to(torch.uint8).view(16, 16)
    others = noise(16, 16), torch.randperm(16)
    program = compiled(function, raw.bool(), *others)
    assert_close(program(raw.view(torch.bool), *others), function, (raw.bool(), *others))


def test_buffers_in_the_arena_keep_their_padding():
    plan = compiled(lambda x: x @ x @ x @ x, noise(16, 16)).plan
    first, second = sorted(plan.layout().offsets.values())
    assert second - first >= 16 * 16 * 4 + 32


def test_a_convolution_runs_on_the_cube():
    def function(x, w, b):
        return F.conv2d(x, w, b, stride=2, padding=1).relu()

    program, _ = checked(function, noise(2, 5, 15, 17), noise(24, 5, 3, 3), noise(24))
    kinds = [kernel.properties["core_type"] for kernel in program.plan.kernels]
    assert kinds == ["vector", "mix"]  # the padded image, and the product


@pytest.mark.parametrize("rows", [10, 5000])
@pytest.mark.parametrize("bad", [-(2**40), 2**32 + 1])
def test_an_index_out_of_range_raises_and_the_next_call_is_sound(rows, bad):
    table, ids = noise(rows, 24), torch.randint(rows, (70,))
    program = compiled(F.embedding, ids, table)
    with pytest.raises(KernelError, match="out of range"):
        program(ids.index_fill(0, torch.tensor(66), bad), table)
    assert torch.equal(program(ids, table), table[ids])


def test_wide_integers_keep_all_their_bits():
    x = torch.tensor([[2**62, -(2**62), 2**53 + 1], [2**53, -1, 2**32]])
    checked(lambda x: (x.t().contiguous(), x < x.flip(0), x.amax(0), x // 7, x.argmin()), x)


def test_float64_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="float64"):
        compiled(torch.exp, noise(4).double())


def test_an_artifact_simulates_without_torch(tmp_path):
    x = noise(9, 40)
    compiled(lambda x: x.softmax(1), x).save(tmp_path / "model.npu")
    np.save(tmp_path / "x.npy", x.numpy())
    script = (
        "import sys, numpy, npucc;"
        "numpy.save('y.npy', npucc.load('model.npu')(numpy.load('x.npy')));"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), x.softmax(1), rtol=1e-5)
