"""A program with dynamic sizes gives eager's result at each of them, or refuses the call."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

import npucc
from npucc.runtime.errors import InputError


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def served(program, function, calls):
    """The calls that the program does not refuse. It must be right for those."""
    accepted = []
    for key, args in calls.items():
        try:
            got = program(*args)
        except InputError as error:
            assert ".shape[" in str(error)
        else:
            assert_close(got, function(*args), equal_nan=True)
            accepted.append(key)
    return accepted


def attend(x):
    x = x[None, None]
    return F.scaled_dot_product_attention(x, x, x, is_causal=bool(x.shape[2] > 1)).flatten(2)


def flat_transpose(x):
    y = x.t()
    return (y if y.is_contiguous() else y.contiguous()).view(-1) * 2


def expanded_if_needed(x):
    row = torch.arange(4.0)[None]
    row = row if x.shape[0] == 1 else row.expand(x.shape[0], -1)
    return x + row.view(row.shape[0], 2, 2).flatten(1)


def resample(x):
    ramp = x[0][None, None]
    return F.interpolate(ramp, size=x.shape[0], mode="linear", align_corners=True)


# Each function of a matrix, and the fewest rows that its program serves.
FEWEST_ROWS = {
    "reductions": (lambda x: (x.sum(0), x.mean(0), x.softmax(0), x.cumsum(0), x.t().flatten()), 0),
    "last_row": (lambda x: x[-1] * 2, 1),
    "extreme": (lambda x: x.max(), 1),
    "pool": (lambda x: F.adaptive_avg_pool1d(x.t(), 3), 1),
    "last_two": (lambda x: x[-2:].mean(0), 2),
    "last_but_one": (lambda x: x[-2::2] + 1, 2),
    "squeeze": (lambda x: x.squeeze().sum(0), 2),
    "smaller_size": (lambda x: x * min(x.shape[0], 2), 0),
    "resampling": (resample, 1),
    "branch_at_one": (lambda x: x * 2 if x.shape[0] > 1 else x - 1, 2),
    "branch_at_zero": (lambda x: x.sum(0) if x.numel() else x.new_ones(4), 1),
    "branch_of_constants": (lambda x: x * torch.tensor(2.0 if x.size(0) >= 2 else 3.0), 2),
    "branch_on_layout": (lambda x: x * 2 if x.t().is_contiguous() else x - 1, 2),
    "branch_on_stride": (lambda x: x * 2 if x.t().contiguous().stride(1) == 4 else x - 1, 2),
    "write_to_a_copy": (lambda x: (y := x + 1).t().reshape(-1).mul_(2).sum() + y, 2),
    "branch_that_only_expands": (expanded_if_needed, 0),
    "branch_that_only_copies": (flat_transpose, 0),
    "branch_that_changes_nothing": (attend, 1),
}


@pytest.mark.parametrize("name", FEWEST_ROWS)
def test_a_dim_that_allows_zero_and_one(name):
    function, fewest = FEWEST_ROWS[name]
    program = npucc.compile(function, torch.ones(6, 4), dynamic_shapes=({0: Dim("rows", max=9)},))
    calls = {rows: (torch.randn(rows, 4),) for rows in (0, 1, 2, 9)}
    assert [rows for rows in served(program, function, calls) if rows or not fewest] == [
        rows for rows in calls if rows >= fewest
    ]


def test_usual_layers_serve_a_batch_of_one():
    torch.export.default_decompositions()  # as the user's own exports do, before any of ours
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)),
        *(nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(2), nn.Flatten(2)),
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ).eval()
    program = npucc.compile(model, torch.ones(3, 2, 6, 6), dynamic_shapes=({0: Dim("batch")},))
    x = torch.randn(1, 2, 6, 6)
    assert_close(program(x), model(x), rtol=1e-3, atol=1e-3)


def test_one_query_does_not_ignore_a_causal_mask_over_many_keys():
    def model(query, key):
        return F.scaled_dot_product_attention(query, key, key, is_causal=bool(query.shape[2] > 1))

    shapes = {2: Dim("queries", min=1)}, {2: Dim("keys", min=1)}
    calls = {
        (queries, keys): (torch.randn(1, 2, queries, 4), torch.randn(1, 2, keys, 4))
        for queries in (1, 3)
        for keys in (1, 5)
    }
    program = npucc.compile(model, calls[3, 5], dynamic_shapes=shapes)
    assert served(program, model, calls) == [(1, 1), (3, 1), (3, 5)]


@pytest.mark.parametrize("strict", [False, True])
def test_relations_between_named_dims_are_checked(strict):
    def model(x, y, longer):
        return longer[1:] + x if x.shape[0] != y.shape[0] else x

    rows = Dim("rows", max=40)
    shapes = (({0: rows}, {0: Dim("others")}, {0: rows + 1}),)
    calls = {
        (m, n): (torch.randn(m), torch.randn(n), torch.randn(m + 1))
        for m, n in [(4, 6), (1, 3), (0, 1), (5, 5), (1, 1)]
    }
    file = io.BytesIO()
    exported = torch.export.export(
        Calling(model), calls[4, 6], dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(exported, file)
    for each in (exported, torch.export.load(file)):
        assert served(npucc.compile(each), model, calls) == [(4, 6), (1, 3), (0, 1)]


def test_a_size_expression_of_one_broadcasts_and_must_stay_one():
    def model(x):
        return x - x[::8]

    program = npucc.compile(model, torch.ones(6), dynamic_shapes=({0: Dim.AUTO},))
    assert served(program, model, {n: (torch.randn(n),) for n in (2, 8, 9)}) == [2, 8]


def test_a_shortcut_that_a_decomposition_takes_is_checked():
    def model(x):
        return x.roll(4, 0) + F.interpolate(x[None, None], size=6, mode="linear").sum()

    program = npucc.compile(model, torch.ones(6), dynamic_shapes=({0: Dim.AUTO},))
    assert 6 in served(program, model, {n: (torch.randn(n),) for n in (2, 3, 4, 6, 7, 12)})


def test_assertions_about_sizes_become_conditions():
    def model(x):
        return x.view(-1, 3).sum(1)

    exported = torch.export.export(
        Calling(model),
        (torch.ones(12),),
        dynamic_shapes=(({0: Dim("length", min=6)},),),
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    calls = {n: (torch.randn(n),) for n in (6, 7, 9)}
    assert served(npucc.compile(exported), model, calls) == [6, 9]
