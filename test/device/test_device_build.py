"""Huawei's own compiler builds device binaries, with a script in the place of the toolkit's."""

import sys

import pytest
import torch

import npucc
from npucc.runtime.errors import CompileError, DeviceError

HIVMC = """
import pathlib, sys
if "--version" in sys.argv:
    print("hivmc 0.2.0")
else:
    source, binary = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[sys.argv.index("-o") + 1])
    binary.write_bytes(b"ELF of " + source.read_bytes())
"""


def compiled():
    return npucc.compile(torch.nn.Softmax(1), (torch.zeros(4, 64),), target="ascend910b3")


@pytest.fixture
def install_hivmc(monkeypatch, tmp_path):
    monkeypatch.delenv("BISHENG_INSTALL_PATH", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        (tmp_path / "hivmc").write_text(f"#!{sys.executable}\n{script}")
        (tmp_path / "hivmc").chmod(0o755)

    return install


def test_binaries_go_into_the_artifact(install_hivmc, tmp_path):
    install_hivmc(HIVMC)
    compiled().save(tmp_path / "model.npu")
    (kernel,) = npucc.load(tmp_path / "model.npu").executor.plan.kernels
    binary = kernel.files["device.o"]
    assert binary.startswith(b"ELF of ") and b"npucc_kernel" in binary
    assert b'"VECTOR_CORE_COUNT", 40' in binary


def test_a_failure_of_the_toolkit_is_an_error(install_hivmc):
    install_hivmc("raise SystemExit('no licence')")
    with pytest.raises(CompileError, match="no licence"):
        compiled()


def test_without_the_toolkit_the_device_is_refused(install_hivmc, tmp_path):
    compiled().save(tmp_path / "model.npu")
    with pytest.raises(DeviceError, match="no device binaries.*hivmc"):
        npucc.load(tmp_path / "model.npu", device="npu")
