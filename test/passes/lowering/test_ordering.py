"""Sorts, selections and searches give eager's bits: its NaNs, its signed zeros and its ties."""

import math

import pytest
import torch
from agreement import TARGETS, assert_agrees, assert_gradients_agree, compiled, noise
from torch.utils._pytree import tree_leaves

import npucc

INF, NAN = math.inf, math.nan
NUMBERS = [0.0, -0.0, INF, -INF, 1e-42, -1e-42]
DTYPES = [torch.float16, torch.bfloat16, torch.bool, torch.uint8, torch.int16, torch.int64]


def awkward(*shape, dtype=torch.float32, special=(*NUMBERS, NAN, -NAN)):
    """Many ties, and the ends of the dtype's range."""
    x = noise(*shape) * 20
    x = x.where(torch.rand(shape) < 0.5, x.round())
    if dtype is torch.bool:
        return x > 0
    if not dtype.is_floating_point:
        x, special = x.long() * (2**31 + 7), (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    special = torch.tensor(special)[torch.randint(len(special), shape)]
    return x.where(torch.rand(shape) < 0.9, special).to(dtype)


def assert_exact(function, *calls, target="cpu", like=None):
    """Each call is a tuple of arguments. With several, every size is dynamic."""
    automatic = torch.export.Dim.AUTO
    shapes = tuple({d: automatic for d in range(x.dim()) if x.shape[d] > 1} for x in calls[0])
    program = npucc.compile(
        function, calls[0], target=target, dynamic_shapes=shapes if calls[1:] else None
    )
    for call in calls:
        results = program(*call), (like or function)(*call)
        for ours, theirs in zip(*map(tree_leaves, results), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
            assert ((ours.signbit() == theirs.signbit()) | theirs.isnan()).all()
    return program


def in_order(x, dim=-1, descending=False):
    return tuple(x.sort(dim=dim, descending=descending, stable=True))


def first(x, k, dim=-1, largest=True):
    """`topk`, whose order of ties eager leaves open."""
    return [each.narrow(dim, 0, k) for each in in_order(x, dim, largest)]


@pytest.mark.parametrize("target", TARGETS)
def test_rows_and_columns_are_sorted_stably(target):
    assert_exact(lambda x: (in_order(x), in_order(x, 0, True)), (awkward(13, 300),), target=target)


@pytest.mark.parametrize("width", [16, 32, 64])
def test_each_vector_width_sorts_any_length(width):
    calls = [(awkward(3, n),) for n in (20, 2, 63, 64, 65, 513, 4100)]
    assert_exact(in_order, *calls, target=f"cpu,vector_bytes={width}")


@pytest.mark.parametrize(
    "target, dtype",
    [*(("cpu", each) for each in (*DTYPES, torch.float64))]
    + [("ascend910b", each) for each in (torch.bfloat16, torch.int64)],
)
def test_each_dtype_keeps_its_whole_range(target, dtype):
    x = awkward(9, 70, dtype=dtype)
    assert_exact(lambda x: (in_order(x, 1, True), tuple(x.cummin(1))), (x,), target=target)


def test_rows_longer_than_the_cache_with_small_and_large_integers():
    small, large = torch.randint(1000, (70_001,)), awkward(140_000, dtype=torch.int64)
    assert_exact(in_order, (small,), (large,), (large[:9],))


def test_rows_longer_than_the_unified_buffer():
    """Each core merges the pieces of its own rows."""
    assert_exact(in_order, (awkward(9, 700),), target="ascend910b,scratchpad_bytes=16384")


def test_the_cores_share_a_long_row():
    x = torch.stack([awkward(3001), torch.arange(3001.0).flip(0)])
    assert_exact(in_order, (x,), target="ascend910b")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_median_of_everything_keeps_its_sign(dtype):
    calls = [(torch.tensor([-INF, each, each, 3, NAN], dtype=dtype),) for each in (-0.0, 0.0, -2)]
    assert_exact(lambda x: x.nanmedian(), *calls)


def test_a_dynamic_row_outgrows_its_pieces_on_the_ascend():
    assert_exact(in_order, *[(awkward(2, n),) for n in (20, 2, 33, 170)], target="ascend910b")


@pytest.mark.parametrize("target", TARGETS)
def test_top_k_is_the_start_of_a_stable_sort(target):
    def function(x, top=lambda x, *options: tuple(x.topk(*options))):
        return top(x * 0.5, 7), top(x, 2, 0, False)

    x = awkward(3, 5003)
    x[1], x[2] = -INF, x[2].nan_to_num()
    assert_exact(function, (x,), target=target, like=lambda x: function(x, first))


def test_a_dynamic_row_may_have_fewer_groups_than_top_k_keeps():
    calls = [(awkward(2, n),) for n in (1000, 5, 33, 20_000)]
    assert_exact(lambda x: tuple(x.topk(5)), *calls, like=lambda x: first(x, 5))


def test_a_softmax_and_its_top_k_are_one_kernel():
    program = npucc.compile(lambda x: tuple(x.softmax(-1).topk(8)), (noise(512, 64),))
    assert len(program.plan.kernels) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_medians_and_modes(target):
    def function(x):
        whole = x.median(), x.nanmedian() + 0, x.kthvalue(3, 0).values + 0
        return *whole, *x.median(1), *x.nanmedian(1), x.nan_to_num().clamp(-3, 3).int().mode()[0]

    assert_exact(function, (awkward(20, 12),), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_running_extremes_take_the_later_of_equals(target):
    x = torch.cat([awkward(3, 50, special=NUMBERS[:2]).clamp(max=0), awkward(3, 50)])
    assert_exact(lambda x: (*x.cummax(1), *x.cummin(0)), (x,), target=target)


def test_a_long_running_maximum_carries_from_chunk_to_chunk():
    x = (noise(40_000) + torch.arange(40_000).clamp(9000, 20_000) / 3000).round()
    x[33_000] = NAN
    assert_exact(lambda x: tuple(x.cummax(0)), (x,))


@pytest.mark.parametrize("target", TARGETS)
def test_logcumsumexp_neither_overflows_nor_loses_early_terms(target):
    x = noise(4, 150) + torch.linspace(-500, 500, 150)
    x[1, :70], x[2, 9::40], x[3, 140] = -INF, INF, NAN
    assert_agrees(lambda x: x.logcumsumexp(1), x, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_searches_probe_where_eager_does(target):
    def function(table, x, order):
        batched = torch.searchsorted(table, x, sorter=order, side="right")
        return batched, torch.bucketize(x, table[0, :9].contiguous(), out_int32=True)

    table = awkward(2, 70)
    assert_exact(function, (table, awkward(2, 40), table.argsort()), target=target)


def test_a_table_may_be_far_longer_than_its_example():
    tables = (awkward(n, special=NUMBERS).sort().values for n in (7, 2, 31, 32, 70_000))
    calls = [(table, awkward(40)) for table in tables]
    assert_exact(lambda table, x: torch.searchsorted(table, x), *calls)


def test_isin_finds_no_nan():
    def function(x, tests):
        return torch.isin(x, tests), torch.isin(x, tests[:3], invert=True)

    assert_exact(function, (awkward(5, 30), awkward(60)))


def test_no_dims_and_no_elements():
    def function(x, nothing):
        single = x.sort(), x.topk(1), x.median(0), x.cummax(0), x.logcumsumexp(0)
        empty = nothing.sort(), nothing.median(), nothing.long().median(), nothing.cummin(0)
        return *single, *empty, torch.searchsorted(nothing, x)

    assert_agrees(function, noise(), noise(0))


def test_gradients_go_to_the_chosen_elements():
    def function(x):
        chosen = x.sort(0), x.topk(2), x.median(1), x.cummax(1)
        return [each.values for each in chosen], x.median(), x.logcumsumexp(0), x.quantile(0.3, 1)

    assert_gradients_agree(function, noise(5, 9))


@pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")
@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x[:, :0].median(1), "non-zero size"),
        (lambda x: (x > 0).topk(3), "bool"),
        (lambda x: torch.bucketize(x, x), "1 dimension"),
        (lambda x: torch.searchsorted(x, x, side="up"), "side can only be"),
    ],
)
def test_what_eager_refuses_is_refused(function, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        torch.compile(function, backend="npucc")(noise(3, 4))


def test_a_sorter_out_of_range_is_an_error():
    with pytest.raises((RuntimeError, IndexError), match="sorter index out of range"):
        compiled(torch.searchsorted)(noise(4), noise(3), sorter=torch.arange(1, 5))
