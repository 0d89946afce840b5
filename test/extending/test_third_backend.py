"""A back end that npucc knows nothing of compiles and runs real layers."""

from dataclasses import replace

import pytest
import torch
import toy_chip
from torch import nn

import npucc
from npucc.dialects.targets import TARGETS
from npucc.runtime.errors import DeviceError
from npucc.runtime.executors import executor_for
from npucc.tools.profiling import profile


def layer_norm(rows=37, width=300):
    model = nn.LayerNorm(width)
    nn.init.normal_(model.weight), nn.init.normal_(model.bias)
    return model, torch.randn(rows, width) + 3


def linear_with_gelu():
    return nn.Sequential(nn.Linear(200, 90), nn.GELU()), torch.randn(50, 200)


def rows_longer_than_the_scratchpad():
    return layer_norm(3, 9000)


LAYERS = [layer_norm, linear_with_gelu, rows_longer_than_the_scratchpad]


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    torch._dynamo.reset()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("layer", LAYERS)
def test_through_torch_compile(layer, monkeypatch):
    (model, x), launched, launch = layer(), [], toy_chip.ToyExecutor.launch
    monkeypatch.setattr(toy_chip.ToyExecutor, "launch", lambda *a: launched.append(launch(*a)))
    compiled = torch.compile(model, backend="npucc", options={"target": "toy", "fallback": False})
    torch.testing.assert_close(compiled(x), model(x))
    assert any(chip.matrix_instructions for chip in launched) == (layer is linear_with_gelu)
    assert launched


@pytest.mark.parametrize("target", ["toy", "toy,scratchpad_bytes=2048"])
@pytest.mark.parametrize("layer", LAYERS[:2])
def test_ahead_of_time_through_a_file(layer, target, tmp_path):
    model, x = layer()
    npucc.compile(model, (x,), target=target).save(tmp_path / "toy.npu")
    program = npucc.load(tmp_path / "toy.npu")
    assert program.plan.target == "toy"
    torch.testing.assert_close(program(x), model(x))


def test_a_dynamic_batch():
    model, x = linear_with_gelu()
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    program = npucc.compile(exported, target="toy")
    for rows in (3, 70):
        x = torch.randn(rows, 200)
        torch.testing.assert_close(program(x), model(x))


def test_gelu_fuses_with_the_product_and_the_tools_work():
    model, x = linear_with_gelu()
    program = npucc.compile(model, (x,), target="toy")
    (launch,) = profile(program, (x,)).launches
    assert launch.measurement.bytes_read >= (x.numel() + model[0].weight.numel()) * 4


def test_the_chip_enforces_the_size_of_its_scratchpad():
    model, x = layer_norm()
    plan = npucc.compile(model, (x,), target="toy").plan
    smaller = tuple(replace(kernel, properties={"capacity": 1024}) for kernel in plan.kernels)
    layout = plan.layout()
    buffers = [torch.zeros(n, dtype=torch.uint8).numpy() for n in layout.nbytes]
    (launch,) = plan.launches
    with pytest.raises(DeviceError, match="overflow a scratchpad of 1024"):
        executor = executor_for(replace(plan, kernels=smaller), {})
        executor.launch(launch.kernel, [buffers[each] for each in launch.buffers], ())


def stamped(plan):
    kernels = (replace(each, files={**each.files, "stamp": b"toy"}) for each in plan.kernels)
    return replace(plan, kernels=tuple(kernels))


def test_a_saved_program_has_what_its_packager_added(monkeypatch, tmp_path):
    monkeypatch.setattr(toy_chip.ToyBackend, "packager", f"{__name__}:stamped")
    npucc.compile(torch.neg, torch.ones(3), target="toy").save(tmp_path / "toy.npu")
    (kernel,) = npucc.load(tmp_path / "toy.npu").plan.kernels
    assert bytes(kernel.files["stamp"]) == b"toy"


def test_only_a_target_that_asks_gets_spare_bytes():
    plans = (npucc.compile(torch.neg, torch.ones(3), target=x).plan for x in ("toy", "ascend910b"))
    assert [plan.room_for(64) for plan in plans] == [64, 128]


def test_an_installed_back_end_is_found_by_its_entry_point(monkeypatch, tmp_path):
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info" / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (tmp_path / "toy-1.dist-info" / "entry_points.txt").write_text("[npucc.backends]\ntoy = toy_1")
    (tmp_path / "toy_1.py").write_text(
        "import toy_chip\ntoy_chip.register_backend(toy_chip.ToyBackend())"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(TARGETS, "toy")
    assert npucc.compile(torch.neg, torch.ones(3), target="toy").plan.target == "toy"
