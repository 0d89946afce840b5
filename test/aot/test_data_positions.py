"""Indices and bounds that are data, outside any branch or loop."""

import pytest
import torch
from agreement import TARGETS, compiled

import npucc
from npucc.runtime.errors import KernelError, UnsupportedError


def arguments(position):
    return torch.arange(120.0).view(2, 15, 4), torch.ones(2, 2, 4), torch.tensor(position)


def by_index(cache, new, position):
    cache[None, ..., position, 1:3] = new[:, 0, :2]
    return cache[1][position] + cache[[1, 0], position, torch.tensor([0, 2])].sum()


def by_slice(cache, new, position):
    cache[:, position : position + 2] = new
    return cache[:, position - 1 : position + 1] + new


def by_item(cache, new, position):
    start = position.item()
    torch._check(start >= 0)
    cache.narrow(1, start, 2).copy_(new)
    return torch.arange(start, start + 2) * new.max().item() + (position > 2).item()


CASES = [(by_index, [0, -1, 14], [15, -16]), (by_slice, [1, -4, 13], [15, -2, 99])]


def assert_matches_or_fails_cleanly(ours, function, good, bad):
    for position in good:
        given, expected = arguments(position), arguments(position)
        torch.testing.assert_close((ours(*given), given), (function(*expected), expected))
    for position in bad:
        with pytest.raises(KernelError):
            ours(*(given := arguments(position)))
        torch.testing.assert_close(given, arguments(position))


@pytest.mark.parametrize(
    ("function", "good", "bad", "target"),
    [(*case, target) for case, target in zip(CASES, TARGETS)]
    + [(by_item, [0, 13], [-3, 14], "cpu")],
)
def test_a_write_costs_what_it_writes(function, good, bad, target):
    program = npucc.compile(function, arguments(3), target=target)
    assert_matches_or_fails_cleanly(program, function, good, bad)
    assert 0 < sum(kernel.tied_bytes for kernel in program.plan.kernels) <= 2 * 2 * 4 * 4


def test_a_slice_past_the_end_reads_nothing_under_torch_compile():
    def read(cache, new, position):
        return cache[:, position : position + 2] + new

    assert_matches_or_fails_cleanly(compiled(read), read, [3, -4], [15, 99, -2])


def test_no_shape_may_depend_on_data():
    with pytest.raises(
        UnsupportedError, match="slice.Tensor: the shape or layout .* depends on data"
    ):
        npucc.compile(lambda cache, _, position: cache[:, :position].sum(1), arguments(3))
