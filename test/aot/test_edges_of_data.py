"""Numbers, indices and assertions that are data, and the sizes of 0 and 1 that they meet."""

import pytest
import torch
from torch import cond, tensor
from torch.export import Dim

import npucc
from npucc.runtime.errors import InputError, KernelError, UnsupportedError

X = torch.arange(12.0).view(4, 3)
ROWS = {0: Dim("rows", min=0, max=64)}


def test_median_and_isin_of_few_elements():
    def function(t, x):
        return t.median(), t.nanmedian(), t.int().median(), torch.isin(x, t)

    x = tensor([0.0, 1.0])
    program = npucc.compile(function, (torch.ones(5), x), dynamic_shapes=(ROWS, None))
    for t in (torch.arange(1.0, n + 1) for n in (3, 1, 0)):
        got, expected = program(t, x), function(t, x)
        count = 4 if len(t) else 2  # the host decides what NaN is as an integer
        torch.testing.assert_close(got[:count], expected[:count], equal_nan=True)
        assert got[3].equal(expected[3])


def test_floats_that_are_data_are_pythons():
    def function(x, t, divisor):
        a = t.item()
        above = torch.full((), a > 0.1)
        return above, x * ((a + 1e9) - 1e9), t == a + 1e-12, x * (a / divisor.item())

    program = npucc.compile(function, (X, tensor(0.5), tensor(2)))
    for call in (X, tensor(0.1), tensor(3)), (X, tensor(3.0), tensor(-1)):
        torch.testing.assert_close(program(*call), function(*call))
    with pytest.raises(KernelError, match="ZeroDivisionError"):
        program(X, tensor(1.0), tensor(0))


def test_a_branch_takes_one_row_unless_its_body_asks():
    def compiled(body):
        def function(x):
            return cond(x.sum() > 0, body, lambda x: x + 1, (x,))

        return npucc.compile(function, (X,), dynamic_shapes=(ROWS,))

    assert compiled(lambda x: x * 2)(X[:1]).equal(X[:1] * 2)
    for _ in range(2):  # Dynamo has seen the body the second time
        program = compiled(lambda x: x * 2 if x.shape[0] > 1 else x * 3)
        with pytest.raises(InputError, match="another branch"):
            program(X[:1])


def positive(x):
    torch._assert_async((x >= 0).all())
    return x + 1


@pytest.mark.parametrize(
    "function", [positive, lambda x: cond(x.sum() != 0, positive, torch.neg, (x,))]
)
def test_an_assertion_needs_no_message(function):
    program = npucc.compile(function, (X,))
    assert program(X).equal(X + 1)
    with pytest.raises(KernelError, match="an assertion failed"):
        program(-X)


def test_an_assertion_in_an_unused_branch_is_not_lost():
    def function(x):
        cond(x.sum() != 0, positive, torch.neg, (x,))
        return x + 1

    with pytest.raises(UnsupportedError, match="results are not used"):
        npucc.compile(function, (X,))


def write(t, i):
    t[i] = 5.0
    return t * 1


@pytest.mark.parametrize("function", [lambda t, i: t[i] * 2, write])
def test_an_index_that_is_data_takes_one_row(function):
    program = npucc.compile(function, (X.clone(), tensor(1)), dynamic_shapes=(ROWS, None))
    assert program(X[:1].clone(), tensor(-1)).equal(function(X[:1].clone(), tensor(-1)))
    for rows in (0, 1):
        with pytest.raises((InputError, KernelError)):
            program(X[:rows].clone(), tensor(rows))


def test_a_write_into_an_empty_dimension_is_refused():
    with pytest.raises(UnsupportedError, match="empty dimension"):
        npucc.compile(write, (X[:0].clone(), tensor(0)))
