"""The torch device changes its whole process, so each of these tests starts another."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STAND_IN = HERE.parents[1] / "npucc" / "npu" / "stand_in"


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "cases", ["hazard", "op random autocast", "stand_in fused transformers transfer"]
)
def test_cases_pass_and_the_process_exits_cleanly(cases):
    files = [HERE / f"{name}_cases.py" for name in cases.split()]
    options = ["-o", f"pythonpath={shlex.quote(str(STAND_IN))}"] if "stand_in" in cases else []
    outcome = python("-m", "pytest", "-q", "--show-capture=no", *options, *files)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


def test_the_device_is_opt_in_and_may_come_late():
    program = """
import importlib.util, torch, npucc, npucc.backend
assert not hasattr(torch, "npu") and not torch.accelerator.is_available()
torch.ones(1, requires_grad=True).backward()
with torch.inference_mode():
    import npucc.npu
assert importlib.util.find_spec("torch_npu") is None
x = torch.ones(1).npu().requires_grad_()
x.view(()).backward(x.detach()[0])
print(x.grad)
"""
    outcome = python("-c", program)
    assert (outcome.returncode, outcome.stdout) == (0, "tensor([1.], device='npu:0')\n")


SCRIPT = """
import sys, unittest
import torch, torch_npu
from torch_npu.testing.testcase import TestCase, run_tests
from neighbour import ANSWER

class Sums(TestCase):
    @unittest.skip("not today")
    def test_sum(self):
        self.assertEqual(torch.ones(ANSWER, device="npu").sum(), ANSWER + 1)

    @unittest.skipIf(True, "never")
    def test_for_another_machine(self):
        raise AssertionError

if __name__ == "__main__":
    print(torch.npu.get_device_name(), sys.argv[1:])
    run_tests()
"""


def test_the_runner_passes_on_arguments_and_failure(tmp_path):
    folder = tmp_path / "my tests"
    folder.mkdir()
    (folder / "neighbour.py").write_text("ANSWER = 42")
    (folder / "sums.txt").write_text(SCRIPT)
    arguments = "--run-skipped", folder / "sums.txt", "-v"
    outcome = python("-m", "npucc.npu", *arguments, NPUCC_TARGET="ascend910b3")
    assert (outcome.returncode, outcome.stdout) == (1, "Ascend910B3 ['-v']\n"), outcome.stderr
    assert "42.0 and 43" in outcome.stderr
    assert "failures=1, skipped=1" in outcome.stderr
