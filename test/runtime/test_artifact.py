"""Artifacts are reproducible, run without torch, and refuse a machine that cannot run them."""

import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
import pytest
import torch

import npucc
from npucc.runtime.artifact import Artifact
from npucc.runtime.errors import DeviceError, IncompatibleHostError
from npucc.runtime.plan import Machine

COMPILE = """
import sys, torch, npucc
torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(12, 20), torch.nn.BatchNorm1d(20), torch.nn.GELU(), torch.nn.LayerNorm(20)
).eval()
shapes = ({0: torch.export.Dim("batch")},)
for target in ("cpu", "ascend910b"):
    program = npucc.compile(model, (torch.ones(4, 12),), target=target, dynamic_shapes=shapes)
    program.save(f"{sys.argv[1]}-{target}.npu")
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "softmax.npu"
    npucc.compile(torch.nn.Softmax(1), (torch.ones(2, 4),)).save(path)
    return path


def test_the_same_model_gives_the_same_bytes(tmp_path):
    for run in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": run, "OMP_NUM_THREADS": run}
        subprocess.run([sys.executable, "-c", COMPILE, tmp_path / run], env=environment, check=True)
    for target in ("cpu", "ascend910b"):
        first = tmp_path / f"1-{target}.npu"
        npucc.load(first).save(tmp_path / f"3-{target}.npu")
        assert len({each.read_bytes() for each in tmp_path.glob(f"?-{target}.npu")}) == 1


def test_loading_and_running_import_nothing_but_the_runtime(path):
    script = f"""
import sys, numpy, npucc
assert (npucc.load({str(path)!r})(numpy.ones((2, 4), "float32")) == 0.25).all()
assert not {{"torch", "torch_mlir", "sympy"}} & set(sys.modules)
ours = {{".".join(name.split(".")[:2]) for name in sys.modules if name.startswith("npucc.")}}
assert ours == {{"npucc.program", "npucc.method", "npucc.runtime"}}, ours
assert not {{"npucc.runtime.ascend", "npucc.runtime.simulator"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        (Machine("riscv64", ()), "compiled for riscv64"),
        (Machine(platform.machine(), ("avx1024",)), r"lacks \(avx1024\)"),
    ],
)
def test_code_for_another_machine_is_refused(path, tmp_path, machine, message):
    artifact = Artifact.read(path)
    method = artifact.method()
    method = replace(method, plan=replace(method.plan, machine=machine))
    replace(artifact, methods=(method,)).save(tmp_path / "other.npu")
    with pytest.raises(IncompatibleHostError, match=message):
        npucc.load(tmp_path / "other.npu")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the levels are x86-64's")
@pytest.mark.parametrize(("level", "feature"), [(2, "sse4.2"), (3, "avx2"), (4, "avx512f")])
def test_building_for_another_cpu(level, feature, tmp_path):
    x = torch.linspace(-3, 3, 99).view(3, 33)
    npucc.compile(torch.nn.Softmax(1), (x,), cpu=f"x86-64-v{level}").save(tmp_path / "level.npu")
    if llvm.get_host_cpu_features()[feature]:
        torch.testing.assert_close(npucc.load(tmp_path / "level.npu")(x), x.softmax(1))
    else:
        with pytest.raises(IncompatibleHostError, match=feature):
            npucc.load(tmp_path / "level.npu")


def test_a_cpu_artifact_does_not_run_on_a_card(path):
    with pytest.raises(DeviceError, match="cpu target"):
        npucc.load(path, device="npu")


@pytest.mark.parametrize("target", ["cpu", "ascend910b"])
def test_a_loaded_program_does_not_depend_on_its_file(target, tmp_path):
    torch.manual_seed(0)
    x, (first, second) = torch.randn(4, 64), (tmp_path / "first.npu", tmp_path / "second.npu")
    for each in (first, second):
        npucc.compile(torch.nn.Linear(64, 64), (x,), target=target).save(each)
    program, shared = npucc.load(first), npucc.load(second, mmap=True)
    expected, other = program(x), shared(x)
    assert str(first) not in (maps := Path("/proc/self/maps").read_text()) and str(second) in maps
    shutil.copyfile(second, first)
    assert torch.equal(program(x), expected)
    os.truncate(first, 0)
    assert torch.equal(program(x), expected)
    shared.save(second)
    assert torch.equal(shared(x), other) and torch.equal(npucc.load(second)(x), other)


def test_bad_paths_raise_our_errors_and_still_the_systems(path, tmp_path):
    for action in (npucc.load, npucc.load(path).save):
        for bad, kind, message in [
            (tmp_path / "no folder" / "a.npu", FileNotFoundError, "no folder/a.npu"),
            (tmp_path, OSError, "Is a directory"),
            (path / "below", OSError, "Not a directory"),
            (None, TypeError, "not NoneType"),
            (1, TypeError, "not int"),
            ("", ValueError, "not the path"),
            ("a\0b", ValueError, "not the path"),
        ]:
            with pytest.raises(kind, match=message) as raised:
                action(bad)
            assert isinstance(raised.value, npucc.NpuccError)
    with pytest.raises(npucc.NpuccError, match="No space left"):
        npucc.load(path).save("/dev/full")
    assert not os.listdir(tmp_path)
