"""Huawei's own compiler builds device binaries, with a script in the place of the toolkit's."""

import pytest
import torch
import vendor

import npucc
from npucc.dialects.ascend.chip import CHIPS
from npucc.runtime.errors import CompileError, DeviceError


def compiled(target="ascend910b3"):
    """A cube kernel, and a vector kernel that cannot fuse with it."""
    arguments = torch.zeros(16, 64), torch.zeros(64, 48), torch.zeros(5, 7)
    return npucc.compile(lambda x, w, y: (x @ w, y.softmax(1)), arguments, target=target)


@pytest.fixture
def toolkit(monkeypatch, tmp_path):
    """An empty folder, which is all of the PATH."""
    monkeypatch.delenv("BISHENG_INSTALL_PATH", raising=False)
    (folder := tmp_path / "the toolkit").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.mark.parametrize("chip", CHIPS)
def test_binaries_for_each_chip_go_into_the_artifact(toolkit, tmp_path, chip):
    (toolkit / "hivmc").symlink_to(vendor.fake_hivmc())
    compiled(chip.lower()).save(tmp_path / "model.npu")
    cube, vector = (k.files["device.o"] for k in npucc.load(tmp_path / "model.npu").plan.kernels)
    assert b"call @mma_tile" in cube and b"/meta_op.aic.bc" in cube
    assert b"call @vexp" in vector and b"/meta_op.aiv.bc" in vector
    assert f'"CUBE_CORE_COUNT", {CHIPS[chip].cube_cores}'.encode() in cube


@pytest.mark.parametrize("ending", ["exit 1", "exit 0"])
def test_a_toolkit_that_makes_no_binary_is_an_error(toolkit, ending):
    (toolkit / "hivmc").write_text(f"#!/bin/sh\necho no licence >&2\n{ending}")
    (toolkit / "hivmc").chmod(0o755)
    with pytest.raises(CompileError, match="no licence"):
        compiled()


def test_without_the_toolkit_the_device_is_refused(toolkit, tmp_path):
    compiled().save(tmp_path / "model.npu")
    with pytest.raises(DeviceError, match="no device binaries.*hivmc"):
        npucc.load(tmp_path / "model.npu", device="npu")
