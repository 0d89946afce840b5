"""Artifacts that earlier releases saved still open, whole. `stored/make.py` made them."""

import json
import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from stored.make import Products, ramp, slots

import npucc
from npucc.cli.main import main
from npucc.runtime import container
from npucc.runtime.artifact import Artifact
from npucc.runtime.container import FORMAT_VERSION
from npucc.runtime.errors import (
    ArtifactVersionError,
    IncompatibleHostError,
    InputError,
    KernelError,
)

STORED = Path(__file__).parents[1] / "stored"
ON_X86 = platform.machine() == "x86_64"
needs_x86 = pytest.mark.skipif(not ON_X86, reason="the stored code is for x86-64-v2")
VERSIONS = range(1, FORMAT_VERSION + 1)
CPU, ASCEND = (
    [STORED / f"format-{n}-products-{name}.npu" for n in VERSIONS] for name in ("cpu", "ascend")
)
products = pytest.mark.parametrize(
    "path", [*(pytest.param(path, marks=needs_x86) for path in CPU), *ASCEND], ids=lambda x: x.stem
)


def arguments(rows):
    return ramp(rows, 24) * 3, torch.arange(rows) % 10


def printed_json(capsys, *command):
    assert main([*map(str, command), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("version", VERSIONS)
def test_keywords_nested_results_and_buffers(version):
    path = STORED / f"format-{version}.npu"
    assert Artifact.read(path).method().plan.sizes[0].range == "1..64"
    if not ON_X86:
        with pytest.raises(IncompatibleHostError):
            npucc.load(path)
        return
    program, x = npucc.load(path), np.linspace(-2, 2, 24, dtype=np.float32).reshape(3, 8)
    for calls in (1, 2):
        result = program(x, bias=x[0])
        scores = np.exp((x - x.mean(0)) * np.arange(8) + x[0])
        np.testing.assert_allclose(result["scores"], scores / scores.sum(1)[:, None], atol=1e-6)
        assert (result["rows"], program.buffers["calls"]) == (3, calls)


@products
def test_products_run_and_survive_being_saved_again(path, tmp_path):
    program, model = npucc.load(path), Products().requires_grad_(False)
    for rows in (1, 37, 16):
        args = arguments(rows)
        torch.testing.assert_close(program(*args), model(*args), atol=1e-4, rtol=0)
        total = torch.from_numpy(program.buffers["total"])
        torch.testing.assert_close(total, model.total, atol=1e-3, rtol=0)
        program.save(tmp_path / "again.npu")
        program = npucc.load(tmp_path / "again.npu")


@products
def test_products_refuse_bad_sizes_and_indices(path):
    program, (x, ids) = npucc.load(path), arguments(3)
    with pytest.raises(InputError, match="outside its range 1..64"):
        program(*arguments(65))
    with pytest.raises(KernelError, match="out of"):
        program(x, ids + 8)
    np.testing.assert_array_equal(program.buffers["total"], ramp(20))


@pytest.mark.parametrize("path", [*CPU, *ASCEND], ids=lambda x: x.stem)
def test_products_are_inspected(path, capsys):
    facts = printed_json(capsys, "inspect", path)
    assert [each["name"] for each in facts["inputs"]] == ["x", "ids", "total"]
    ops = {op for kernel in facts["kernels"] for op in kernel["ops"]}
    assert {"aten.addmm", "aten.mm", "aten.native_layer_norm"} <= ops
    assert main(["inspect", str(path)]) == 0
    assert "x: float32[s0, 24]" in capsys.readouterr().out


@pytest.mark.parametrize("path", ASCEND, ids=lambda x: x.stem)
def test_the_ascend_one_has_the_hivm_of_cube_and_vector_kernels(path, tmp_path):
    assert main(["inspect", str(path), "--hivm", str(tmp_path)]) == 0
    sources = [file.read_text() for file in tmp_path.iterdir()]
    assert {"mmadL1" in source for source in sources} == {True, False}


@products
def test_products_are_profiled(path, capsys):
    kernels = printed_json(capsys, "profile", path)["kernels"]
    assert len(kernels) == len(Artifact.read(path).method().plan.launches)
    assert all(kernel["microseconds"] > 0 for kernel in kernels)
    (second,) = [kernel for kernel in kernels if "aten.mm" in kernel["ops"]]
    assert second["bytes_read"] >= 4 * (16 * 40 + 40 * 20)
    assert second["bytes_written"] >= 4 * 16 * 20


@products
def test_products_are_checked(path):
    model = Products()
    assert npucc.check(npucc.load(path), model, arguments(5)).passed
    model.bias.data[3] += 0.5
    assert not npucc.check(npucc.load(path), model, arguments(5)).passed


@needs_x86
def test_methods_share_a_buffer_that_the_file_leaves_out():
    program, modules = npucc.load(STORED / "format-2-methods.npu"), slots()
    for name in ("read", "write", "read"):
        torch.testing.assert_close(program[name](ramp(8)), modules[name](ramp(8)))


def test_a_field_from_a_later_release_asks_for_an_upgrade(tmp_path):
    _, entries = container.read(ASCEND[-1])
    manifest = json.dumps(json.loads(entries["manifest"].tobytes()) | {"novelty": 1}).encode()
    kept = {name: data for name, data in entries.items() if not name.startswith("padding/")}
    container.write(tmp_path / "later.npu", kept | {"manifest": manifest})
    with pytest.raises(ArtifactVersionError, match="'novelty'.*upgrade npucc"):
        npucc.load(tmp_path / "later.npu")
