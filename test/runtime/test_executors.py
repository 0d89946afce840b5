"""A package other than npucc can bring the executor for a target."""

import numpy as np
import pytest

import npucc
from npucc.cli.main import main
from npucc.runtime import executors
from npucc.runtime.artifact import Artifact, CompiledMethod
from npucc.runtime.errors import DeviceError, OptionError
from npucc.runtime.measurements import Measurement
from npucc.runtime.plan import CompiledKernel, GlobalBuffer, Plan, PlannedLaunch
from npucc.runtime.signature import Signature, Tree

X = np.arange(4, dtype=np.float32)


class Abacus(executors.Executor):
    def launch(self, kernel, buffers, sizes):
        operand, result = (each.view(np.float32) for each in buffers)
        result[:] = operand * self.plan.kernels[kernel].properties["factor"]

    def measure(self, kernel, buffers, sizes):
        self.launch(kernel, buffers, sizes)
        return Measurement(7.0, 16, 16, "beads", estimated=True)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "_executors", dict(executors._executors))
    buffers = tuple(GlobalBuffer(name, "float32", (4,), (1,), 16) for name in ("x", "output"))
    kernels, launches = (
        (CompiledKernel("triple", {}, {"factor": 3}),),
        (PlannedLaunch(0, (0,), (1,)),),
    )
    plan = Plan("abacus2", (), buffers, (0,), (1,), (), (), kernels, launches)
    parameters = Tree("dict", children=(Tree("array", "x"),))
    signature = Signature(parameters, 1, Tree("array", value=0), (), (), (), ())
    Artifact((CompiledMethod("forward", signature, plan, ((),)),), {}).save(tmp_path / "abacus.npu")
    return tmp_path / "abacus.npu"


def test_a_registered_executor_runs_its_targets_on_its_device(path):
    executors.register_executor("abacus*", Abacus, device="desk")
    np.testing.assert_array_equal(npucc.load(path, device="desk")(X), 3 * X)
    with pytest.raises(DeviceError, match="abacus2 target cannot run on device 'cpu'"):
        npucc.load(path)
    with pytest.raises(OptionError, match="'cpu' or 'desk' or 'npu', not 'gpu'"):
        npucc.load(path, device="gpu")


def test_the_command_line_finds_an_installed_executor(path, tmp_path, monkeypatch, capsys):
    (metadata := tmp_path / "abacus-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: abacus\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[npucc.executors]\nabacus = abacus_plugin\n")
    (tmp_path / "abacus_plugin.py").write_text(
        "from npucc.runtime.executors import register_executor\n"
        f"register_executor('abacus2', '{__name__}:Abacus')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["profile", str(path)]) == main(["inspect", str(path)]) == 0
    assert "7.0 us in 1 launches on abacus2" in capsys.readouterr().out


def test_a_missing_dependency_is_named(path):
    executors.register_executor("abacus2", "beads_that_nobody_has:Abacus")
    with pytest.raises(DeviceError, match="needs beads_that_nobody_has, which is not installed"):
        npucc.load(path)
