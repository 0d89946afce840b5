"""Format 1 has cube kernels that overrun L0B. Each stored one is `F.linear(x, w)` in float16."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import npucc
from npucc.runtime.ascend.device import Device
from npucc.runtime.errors import DeviceError, SimulatorError
from npucc.runtime.simulator.executor import SimulatedKernel

pytestmark = pytest.mark.parametrize("columns", [144, 400])


def path_of(columns):
    return Path(__file__).parents[1] / "stored" / f"format-1-linear-{columns}.npu"


def stored(columns):
    return npucc.load(path_of(columns))


def test_the_simulator_repairs_it(columns):
    random = np.random.default_rng(0)
    x, w = (random.integers(-3, 4, (rows, 128)).astype(np.float32) for rows in (3072, columns))
    result = stored(columns)(x.astype(np.float16), w.astype(np.float16))
    np.testing.assert_array_equal(result, x @ w.T)


def test_the_simulator_refuses_the_kernel_as_it_is(columns):
    kernel = stored(columns).plan.kernels[0]
    unmarked = replace(kernel, properties={**kernel.properties, "overruns_l0b": False})
    with pytest.raises(SimulatorError, match="may overrun L0B"):
        SimulatedKernel(unmarked).run([], [])


def test_it_is_inspected_without_mlir(columns):
    script = (
        "import sys; sys.modules['torch_mlir'] = None; from npucc.cli.main import main;"
        "sys.exit(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", script, "inspect", path_of(columns)]
    assert "ascend910b" in subprocess.check_output(command, text=True)


def test_a_card_refuses_it_even_with_binaries_and_saved_again(columns, tmp_path):
    stored(columns).save(tmp_path / "again.npu")
    plan = npucc.load(tmp_path / "again.npu").plan
    kernels = (replace(each, files={**each.files, "device.o": b"ELF"}) for each in plan.kernels)
    with pytest.raises(DeviceError, match="L0B buffer: compile the model again"):
        Device(replace(plan, kernels=tuple(kernels)), {})
