"""Resizing, sampling, padding and bags against eager, at sizes that fill several vectors."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import TARGETS, assert_agrees, assert_gradients_agree, compiled, noise

from npucc.runtime.errors import KernelError


def resizes(x):
    return [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, scale_factor=1.7, mode="nearest-exact"),
        F.interpolate(x, (9, 40), mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=(1.02, 0.6), mode="bicubic"),
        F.interpolate(x, (7, 5), mode="bilinear", antialias=True),
    ]


def test_resizes():
    assert_gradients_agree(resizes, noise(1, 3, 18, 17))


def test_resizes_keep_channels_last():
    def function(x):  # eager's kernel for this layout takes 2.05 as 2 at this size
        return F.interpolate(x, scale_factor=(2.05, 7)), F.interpolate(x, 9, mode="bilinear")

    assert_agrees(function, noise(1, 4, 18, 17).contiguous(memory_format=torch.channels_last))


def test_a_resize_of_any_size_compiles_once():
    def shrink(x):
        return F.interpolate(x, (6, 5), mode="bicubic", antialias=True)

    function = compiled(shrink, dynamic=True)
    function(noise(2, 3, 9, 11))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (noise(2, 3, 40, 23), noise(2, 3, 4, 7)):
            torch.testing.assert_close(function(x), shrink(x))


@pytest.mark.parametrize("target", TARGETS)
def test_an_infinity_reaches_only_the_windows_that_hold_it(target):
    x = noise(1, 1, 20, 20)
    x[0, 0, 8, 19] = math.inf
    assert_agrees(lambda x: F.interpolate(x, 7, mode="bilinear", antialias=True), x, target=target)


@pytest.mark.parametrize("options", [("bilinear", "zeros", False), ("nearest", "reflection", True)])
def test_grid_sample(options):
    args = noise(1, 17, 5, 6), noise(1, 4, 9, 2)
    assert_gradients_agree(lambda x, grid: F.grid_sample(x, grid, *options), *args)


def test_spans():
    def spans(x):
        padded = (F.pad(x, (2, 3, -1, 1), mode) for mode in ("reflect", "replicate", "circular"))
        return *padded, x.roll((1, -30), (1, 2)), torch.cat([x.sin(), x.cos(), x[..., :3]], -1)

    assert_gradients_agree(spans, noise(2, 5, 21))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode):
    def bags(table, indices, offsets, weights):
        options = {"mode": mode, "padding_idx": 2, "scale_grad_by_freq": mode == "mean"}
        weights = weights if mode == "sum" else None
        uneven = F.embedding_bag(indices, table, offsets, per_sample_weights=weights, **options)
        return uneven, F.embedding_bag(indices.view(3, 4), table, mode=mode)

    indices = torch.tensor([5, 5, 1, 2, 2, 0, 6, 1, 5, 2, 3, 3])
    assert_gradients_agree(bags, noise(7, 19), indices, torch.tensor([0, 3, 5, 5, 9]), noise(12))


@pytest.mark.parametrize(
    ("target", "dynamic"), [("cpu", False), ("cpu", True), ("ascend910b", False)]
)
def test_means_of_uneven_bags(target, dynamic):
    def means(table, indices, offsets):
        return [
            F.embedding_bag(indices, table, offsets, include_last_offset=is_closed)
            for is_closed in (False, True)
        ]

    args = noise(7, 19), torch.arange(12) % 7, torch.tensor([0, 0, 3, 4, 4, 9, 12])
    assert_agrees(means, *args, target=target, dynamic=dynamic)


def test_bad_bags_are_errors():
    function, table = compiled(lambda *args: F.embedding_bag(*args)), noise(4, 3)
    for indices, offsets in (([0, 4], [0, 1]), ([0, 1], [1, 1]), ([0, 1], [0, 3])):
        with pytest.raises(KernelError, match="embedding_bag"):
            function(torch.tensor(indices), table, torch.tensor(offsets))


def test_rewritten_ops():
    def function(x, y, weight, mask):
        margins = F.multi_margin_loss(x, mask.sum(1) % 3, p=2)
        twice = mask.sum(1) % 3
        fills = x.index_fill(0, twice, y[0, 0]), (x * 2).index_fill_(1, twice, y[0, 1])
        fixed = x.index_fill(1, twice, y[0, 2].detach())
        return F.bilinear(x, y, weight), x.masked_scatter(mask, y), margins, fills, fixed

    assert_gradients_agree(function, noise(4, 3), noise(4, 5), noise(2, 3, 5), noise(4, 3) > 0)


def test_cores_scatter_into_strips_of_their_own():
    args = noise(50, 200), torch.randint(50, (4000,)), noise(4000, 200).round()
    assert_agrees(lambda x, at, rows: x.round().index_add(0, at, rows), *args, target="cpu,cores=3")


def test_long_scans():
    x = noise(2**15 + 13)
    x[30_000] = math.nan
    assert_agrees(lambda x: (x.cummax(0), x.cumsum(0), (x > 0).cumsum(0)), x)


def test_cores_share_a_long_sort():
    x = torch.randint(-300, 300, (2**18 + 77,)) * 2**25
    assert_agrees(lambda x: x.sort(stable=True, descending=True), x, target="cpu,cores=4")
