"""`check`, `inspect` and the command line, on programs of reduced precision."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import npucc
from npucc.cli.main import main
from npucc.tools.comparison import compare


def stack():
    """Too wide for its products to share a kernel, whose layers a report cannot tell apart."""
    layers = [nn.Linear(320, 320), nn.LayerNorm(320), nn.Linear(320, 320), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(320, 320)).requires_grad_(False)


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_a_right_program_passes_and_wrong_ones_fail(precision):
    model, x = stack(), torch.randn(50, 320)
    program = npucc.compile(model, x, precision=precision)
    assert npucc.check(program, model, x)
    assert not npucc.check(program, model, x, tolerance=1e-4)
    other = copy.deepcopy(model)
    other[2].weight[7].neg_()
    report = npucc.check(program, other, x)
    assert not report and "more than its precision explains" in repr(report)
    assert "2" in next(each for each in report.layers if not each.comparison.passed).modules


def test_the_layer_that_adds_most_error_comes_first():
    model, x = stack(), torch.randn(50, 320)
    model[1].bias.fill_(20)  # which the next layer must cancel
    model[2].bias.copy_(-20 * model[2].weight.sum(1))
    report = npucc.check(npucc.compile(model, x, precision="int8"), model, x)
    assert report.passed
    assert [each.modules for each in report.layers][:1] == [("2",)] and len(report.layers) == 3
    kept = npucc.check(npucc.compile(model, x, precision="int8", keep_float32=["2"]), model, x)
    assert kept.outputs[0].relative_error < report.outputs[0].relative_error / 5


def test_a_greatest_value_that_moves_is_no_failure():
    class Classes(nn.Sequential):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    model, x = Classes(nn.Linear(64, 300)), torch.randn(60, 64)
    program = npucc.compile(model, x, precision="int4")
    assert (program(x) != model(x)).any() and npucc.check(program, model, x)
    assert not npucc.check(program, Classes(nn.Linear(64, 300)), x)


def test_the_commands_compile_check_and_inspect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(stack(), (torch.randn(50, 320),)), "m.pt2")
    np.save("a.npy", torch.randn(50, 320).numpy())
    np.savez("b.npz", input=torch.randn(50, 320).numpy())
    np.save("short.npy", torch.randn(50, 63).numpy())
    command = ["compile", "m.pt2", "--precision", "int8", "--keep-float32", "4", "--calibration"]
    assert main([*command, "a.npy", "short.npy"]) == 2
    assert "sample 2 does not fit: input must have the shape [50, 320]" in capsys.readouterr().err
    assert main([*command, "a.npy", "b.npz"]) == main(["check", "m.npu", "m.pt2"]) == 0
    assert main(["inspect", "m.npu"]) == 0
    text = capsys.readouterr().out
    assert "error added" in text and "reduced  to int8, but for 4" in text and "100 KiB" in text
    main(["inspect", "m.npu", "--json"])
    weights = json.loads(capsys.readouterr().out)["weights"]
    large = [(each["dtype"], each["bytes"]) for each in weights if each["bytes"] > 4096]
    assert large == [("int8", 320 * 320)] * 2 + [("float32", 4 * 320 * 320)]


def test_one_noisy_token_of_a_batch_is_judged_by_its_own_noise():
    exact = torch.randn(16, 32, 64).double()
    levels = torch.full((16, 32, 1), 1e-4)
    levels[3, 20] = 3e-2
    eager, ours = ((exact + levels * torch.randn_like(exact)).float() for _ in range(2))
    assert compare("y", ours, eager, None, (eager - exact).abs()).passed
    ours[5, 7] *= 1.02
    assert not compare("y", ours, eager, None, (eager - exact).abs()).passed


def test_the_products_inside_a_recurrent_layer_may_round():
    model, x = nn.RNN(32, 32).requires_grad_(False), torch.randn(20, 2, 32)
    assert npucc.check(npucc.compile(model, x, precision="int8"), model, x)


def test_clipping_is_ranked_and_fails_only_the_result_that_it_spoils():
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1))
    x, *samples = torch.randn(9, 1, 16, 16, 16)
    program = npucc.compile(model, x, precision="int8", calibration=samples)
    assert npucc.check(program, model, x)
    x[0, :, 3, 3] = model[0].weight[5].flatten().sign().detach() * 1.7
    report = npucc.check(program, model, x)
    assert not report and [each.modules for each in report.layers] == [("0",), ("2",)]
    assert report.layers[0].comparison.relative_error > 0.03
    assert all(each.comparison.passed for each in report.layers)
