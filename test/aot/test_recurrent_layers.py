"""LSTMs, GRUs and RNNs become loops."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import npucc
from npucc.runtime.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("layer", "shapes", "target"),
    [
        (lambda: nn.LSTM(5, 6), [(7, 5), ((1, 6), (1, 6))], "cpu"),
        (lambda: nn.LSTM(5, 6, bidirectional=True), [(3, 2, 5)], "ascend910b"),
        (lambda: nn.GRU(5, 6, 2, dropout=0.5).eval(), [(7, 2, 5), (2, 2, 6)], "cpu"),
        (lambda: nn.RNN(5, 6, nonlinearity="relu", bidirectional=True), [(1, 2, 5)], "cpu"),
    ],
    ids=["unbatched", "simulated", "gru", "one step"],
)
def test_a_layer_matches_eager(layer, shapes, target):
    args = [torch.randn(x) if type(x[0]) is int else tuple(map(torch.randn, x)) for x in shapes]
    layer = layer()
    program = npucc.compile(layer, args, target=target)
    torch.testing.assert_close(program(*args), layer(*args))
    assert target != "cpu" or npucc.check(program, layer, args).passed


def test_steps_and_batch_are_dynamic():
    layer = nn.LSTM(5, 6, 2, bias=False, batch_first=True, bidirectional=True, proj_size=3)
    shapes = ({0: Dim("batch"), 1: Dim("steps")},)
    program = npucc.compile(layer, (torch.randn(3, 7, 5),), dynamic_shapes=shapes)
    for shape in ((3, 7, 5), (1, 1, 5), (2, 300, 5)):
        torch.testing.assert_close(program(x := torch.randn(shape)), layer(x))
    with pytest.raises(InputError):
        program(torch.randn(2, 0, 5))


@pytest.mark.filterwarnings("ignore:.*_flat_weights")
def test_an_exported_program_gets_a_loop_whose_steps_write_one_row():
    layer, x = nn.RNN(5, 6), torch.randn(20, 2, 5)
    program = npucc.compile(torch.export.export(layer, (x,)))
    torch.testing.assert_close(program(x), layer(x))
    plan = program.plan
    (loop,) = plan.controls
    body = plan.launches[loop.middle : loop.end]
    assert len(plan.launches) < 20
    assert max(plan.kernels[launch.kernel].tied_bytes for launch in body) <= 2 * (2 * 6 * 4)
    untied = (n for launch in body for n in launch.results if n not in dict(launch.ties))
    assert all(plan.buffers[buffer].nbytes <= 2 * 6 * 4 for buffer in untied)
