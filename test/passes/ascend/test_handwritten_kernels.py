"""The forms of the cube's ops, and "mix" kernels, on the simulator and in Huawei's compiler."""

import re
from pathlib import Path

import numpy as np
import pytest
import vendor
from torch_mlir import ir

from npucc.dialects.ascend.ops import ascend_context
from npucc.dialects.targets import TARGETS
from npucc.passes.ascend.double_buffer import DoubleBuffer
from npucc.passes.ascend.emit_hivm import EmitHivm
from npucc.passes.ascend.reuse_buffers import ReuseBuffers
from npucc.runtime.ascend.device_build import Toolchain
from npucc.runtime.errors import SimulatorError
from npucc.runtime.plan import CompiledKernel
from npucc.runtime.simulator.executor import SOURCE, SimulatedKernel

FACTS = {
    "attention": {"core_type": "mix", "cores": 2, "workspaces": [8192, 4096]},
    "linear": {"size_arguments": [0]},
    "integers": {},
}


def kernel(name, old="", new=""):
    text = Path(__file__).with_name("kernels").joinpath(f"{name}.mlir").read_text()
    assert old in text
    facts = {"core_type": "cube", "cores": 1, "messages": [], "size_arguments": []}
    facts |= {"chip": "Ascend910B2", "megahertz": 1800, "scratch_bytes": 8192} | FACTS[name]
    with ascend_context():
        module = ir.Module.parse(text.replace(old, new))
        DoubleBuffer(TARGETS["ascend910b"]).run(module)
        ReuseBuffers().run(module)
        files = {SOURCE: str(module).encode()}
        EmitHivm().run(module)
        return CompiledKernel(name, files | {"hivm.mlir": str(module).encode()}, facts)


def run(kernel, *arrays, sizes=()):
    SimulatedKernel(kernel).run([array.reshape(-1).view(np.uint8) for array in arrays], sizes)


def noise(*shape, dtype=np.float16):
    return (np.random.default_rng(shape).standard_normal(shape) / 4).astype(dtype)


def attend(old="", new=""):
    q, (k, v), (y, totals) = noise(64, 32), noise(2, 96, 32), np.zeros((2, 64, 32), np.float32)
    run(kernel("attention", old, new), q, k, v, y, totals)
    return np.exp(q.astype(float) @ k.T.astype(float)), v, y, totals


def test_the_three_cores_of_a_block_are_timed_as_far_as_flags_let_them_overlap():
    q, (k, v), results = noise(64, 32), noise(2, 96, 32), np.zeros((2, 64, 32), np.float32)
    buffers = [array.reshape(-1).view(np.uint8) for array in (q, k, v, *results)]
    simulated = SimulatedKernel(kernel("attention"))
    measured, ran = simulated.measure(buffers, ()), simulated.run(buffers, ())
    assert (measured.bytes_read, measured.bytes_written) == (ran.bytes_read, ran.bytes_written)

    def starts(core, name):
        return [each.start for each in measured.events if (each.core, each.name) == (core, name)]

    exps, products = starts("vector 2", "exp"), starts("cube 1", "matmul")
    assert len(exps) == 3 and exps == starts("vector 3", "exp")
    assert all(s < e < p for s, e, p in zip(products[::2], exps, products[1::2], strict=True))


def test_cube_and_vector_cores_take_turns_and_each_half_keeps_its_own_state():
    weights, v, y, totals = attend()
    np.testing.assert_allclose(y, weights @ v, atol=5e-3)
    np.testing.assert_allclose(totals, weights.reshape(64, 3, 32).sum(1), rtol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"ascend.fixpipe"(%s,', "//", "core 0, half 0: read of uninitialized workspace"),
        ('"ascend.store"(%narrow,', "//", "core 0: read of uninitialized workspace"),
        ("%slot = arith.muli %block", "%slot = arith.muli %c0", "core 1: race: .* core 0 wrote"),
        ("%skip = arith.muli %half", "%skip = arith.muli %c0", "half 1: race: .* other half wrote"),
        (
            "%totals to offset: [%start]",
            "%scores to offset: [%slot]",
            "half 1: race: it writes a byte that the other half wrote",
        ),
        (
            "%before = arith.muli %half, %c512 : index\n    %start = arith.addi %tile, %before : "
            "index\n    %rows = memref.reinterpret_cast %totals",
            "%start = arith.addi %tile, %c512 : index\n%rows = memref.reinterpret_cast %scores",
            "half 0: race: it writes a byte that the other half read",
        ),
        (
            "%e = memref",
            "%one = memref.load %from[%c0] : !FloatRows\n%e = memref",
            "the scalar unit's cache misses",
        ),
        (
            "%k1 = memref",
            "%one = memref.load %k[%c0] : !KV\n%k1 = memref",
            "only a vector core reads",
        ),
    ],
)
def test_a_mix_kernel_stops_at(old, new, message):
    with pytest.raises(SimulatorError, match=message):
        attend(old, new)


@pytest.mark.parametrize("rows", [5, 16])
def test_bands_of_rows_and_columns_with_a_bias_and_relu(rows):
    x, w, bias = noise(2 * rows, 21), noise(32, 32), noise(24, dtype=np.float32)
    x[0, 0], y = np.nan, np.zeros((2 * rows, 24), np.float16)
    run(kernel("linear"), x, w, bias, y, sizes=[rows])
    expected = np.maximum(x.astype(float) @ w[:21, :24] + bias, 0)
    np.testing.assert_allclose(y, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "rows", "message"),
    [
        ("", "", 17, "out of bounds"),
        ("%b[0, %column]", "%b[0, %c21]", 5, "starts inside a fractal"),
    ],
)
def test_a_part_must_fit_its_tile(old, new, rows, message):
    arrays = noise(34, 21), noise(33, 32), noise(24, dtype=np.float32), noise(34, 24)
    with pytest.raises(SimulatorError, match=message):
        run(kernel("linear", old, new), *arrays, sizes=[rows])


def test_products_of_bytes_are_exact():
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 32, 32), np.int8)
    bias, y = np.arange(32, dtype=np.int32) + 2**30, np.zeros((32, 32), np.int32)
    run(kernel("integers"), a, b, bias, y)
    np.testing.assert_array_equal(y, a.astype(int) @ b + bias)


@pytest.mark.parametrize("name", FACTS)
def test_huaweis_compiler_accepts(name):
    vendor.accepted(kernel(name))


def test_huaweis_compiler_orders_both_workspaces_both_ways_and_leaves_the_halves_alone():
    text = Toolchain(vendor.fake_hivmc()).build(kernel("attention")).decode()
    steps = r"sync_block_(set|wait)|call @(fixpipe|nd2nz|load|store)"
    cube, vector = (
        " ".join(map("".join, re.findall(steps, loop)))
        for loop in re.findall(r"scf\.for.*?\n    }", text, re.S)
    )
    assert cube == "nd2nz wait fixpipe set wait nd2nz set nd2nz"
    assert vector == "wait load set wait store set"
    assert "memref<256x" not in text
