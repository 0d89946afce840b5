"""Layers of real models, whose weights are known at compile time."""

import pytest
import torch
import torch.nn.functional as F
from programs import noise
from torch import nn

import npucc
from npucc.tools.profiling import profile


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self, heads, shared_heads, biases, rotates=False):
        super().__init__()
        sides = zip((heads, shared_heads, shared_heads), biases)
        self.projections = nn.ModuleList(nn.Linear(40, 24 * n, bias) for n, bias in sides)
        self.rotates = rotates

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (-1, 24)).transpose(1, 2) for each in self.projections)
        if self.rotates:
            q, k = (t * 0.6 + torch.cat([-t[..., 12:], t[..., :12]], -1) * 0.8 for t in (q, k))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def cube_launches(model, x, **options):
    """The bytes that each launch on the cube alone writes, once the model has matched eager."""
    program = npucc.compile(model, (x,), target="ascend910b", **options)
    assert npucc.check(program, model, (x,))
    return [
        each.measurement.bytes_written
        for each in profile(program, (x,)).launches
        if program.plan.kernels[each.launch.kernel].properties["core_type"] == "cube"
    ]


@pytest.mark.parametrize(
    ("shared_heads", "biases", "rotates", "launches"),
    [(4, (True,) * 3, False, 1), (2, (False,) * 3, True, 1), (4, (True, False, True), False, 2)],
)
def test_projections_of_one_input_are_one_product(shared_heads, biases, rotates, launches):
    model = Attention(4, shared_heads, biases, rotates).half()
    written = cube_launches(model, noise(2, 35, 40, dtype=torch.float16))
    assert len(written) == launches
    assert sum(written) == 2 * 35 * (4 + 2 * shared_heads) * 24 * torch.float16.itemsize


def test_merged_projections_take_any_batch():
    model, shapes = Attention(2, 2, (True,) * 3), ({0: torch.export.Dim("batch", max=64)},)
    assert len(cube_launches(model, noise(3, 20, 40), dynamic_shapes=shapes)) == 1


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(1, 16, 9, 9))

    def forward(self, x):
        return x + F.interpolate(self.table, x.shape[2:], mode="bicubic")


def test_resampled_weights_are_folded():
    model, x = Positions(), noise(1, 16, 6, 6)
    program = npucc.compile(model, (x,), target="ascend910b")
    assert npucc.check(program, model, (x,))
    assert [data.nbytes for data in program.artifact.constants.values()] == [x.nbytes]
