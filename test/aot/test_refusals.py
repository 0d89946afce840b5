"""What eager refuses, npucc refuses too, and each misuse of `npucc.compile` has a clear error."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

import npucc
from npucc.runtime.errors import (
    CompileError,
    InputError,
    KernelError,
    OptionError,
    UnsupportedError,
)

X = torch.arange(12.0).view(4, 3)
IMAGE = torch.ones(1, 2, 4, 4)
INDEX = torch.tensor([1, 0])
LINEAR = torch.nn.Linear(3, 2)

REFUSED_BY_EAGER = {
    "product": (lambda x: x @ x.t().bfloat16(), "dtype"),
    "bias": (lambda x: F.linear(x, x, x[:, 0].half()), "dtype"),
    "matrix_by_vector": (lambda x: x @ x[0].half(), "dtype"),
    "convolution": (lambda x: F.conv2d(IMAGE * x[0, 0], IMAGE.half()), "dtype"),
    "norm": (lambda x: F.layer_norm(x, (3,), x[0].double()), "dtype"),
    "softmax_of_integers": (lambda x: x.long().softmax(0), "dtype"),
    "bits_of_floats": (lambda x: x & x, "dtype"),
    "bits_of_halves": (lambda x: x.half() & x.half(), "dtype"),
    "activation_of_integers": (lambda x: F.hardswish(x.long()), "dtype"),
    "threshold": (lambda x: F.hardshrink(x.half(), 1e6), "overflow"),
    "overflow": (lambda x: x.half().masked_fill(x > 0, -1e9), "overflow"),
    "extreme_of_nothing": (lambda x: x[:0].max(), "no elements"),
    "short_source": (lambda x: x.index_add(0, INDEX, x[:2, :1]), "shape"),
    "long_values": (lambda x: x.index_put((INDEX,), x[:3]), "broadcast"),
    "short_mask": (lambda x: x.index_put((x[:1] > 0,), x[0, 0]), "shape"),
    "short_slice": (lambda x: x.slice_scatter(x[:1], 0, 0, 2), "shape"),
    "write_to_nothing": (lambda x: x[:0].scatter(0, INDEX[None], 1.0), "empty"),
}


@pytest.mark.parametrize("name", REFUSED_BY_EAGER)
def test_what_eager_refuses_is_not_compiled(name):
    function, cause = REFUSED_BY_EAGER[name]
    with pytest.raises((RuntimeError, IndexError)):
        function(X)
    with pytest.raises(CompileError, match=cause):
        npucc.compile(function, X)


def test_negative_indices_count_from_the_end_where_eager_takes_them():
    def model(x, index):
        written = x.index_fill(0, index, 7), x.index_fill(1, index, x[0, 1])
        return x[index], x.take(index), x.index_put((index,), x[:2]), written

    index = torch.tensor([1, -3])
    assert_close(npucc.compile(model, (X, index))(X, index), model(X, index))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.index_copy(0, index, x[:2]),
        lambda x, index: x.scatter(0, index[None], 1.0),
        lambda x, index: F.embedding(index, x),
        lambda x, index: F.one_hot(index, 4) * x[0, 1],
    ],
    ids=["index_select", "index_copy", "scatter", "embedding", "one_hot"],
)
def test_elsewhere_negative_indices_are_out_of_range(function):
    program = npucc.compile(function, (X, INDEX))
    assert_close(program(X, INDEX), function(X, INDEX))
    for wrong in (-1, 4):
        with pytest.raises(KernelError):
            program(X, torch.tensor([1, wrong]))


def write_through_reshape(x):
    x.reshape(-1).mul_(2)
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.as_strided((4, 3), (1, 1)).sum(1),
        lambda x: (x * 2).as_strided((4, 3), (1, 1)).sum(1),
        write_through_reshape,
        lambda x: x + 1 if (x * 2).is_contiguous() else x - 1,
        lambda x: x * x.stride(0),
        lambda x: x + x.dim_order()[0],
        lambda x: (x if x.is_contiguous() else x.contiguous()).mul_(2) + 1,
        lambda x: x.contiguous().mul_(2) + 1,
    ],
    ids=["argument", "result", "write", "branch", "stride", "order", "branch_and_write", "copy"],
)
def test_an_argument_whose_layout_the_model_sees_must_lie_like_the_example(function):
    program = npucc.compile(function, X)
    assert_close(program(x=X.clone()), function(X.clone()))
    for other in (X.t().contiguous().t(), np.asfortranarray(X.numpy())):
        with pytest.raises(InputError, match="how x lies in memory"):
            program(x=other)


def test_a_model_that_asks_only_to_copy_takes_any_layout():
    def flat(x, y):
        x = x if x.is_contiguous() else x.contiguous()
        return (
            (x * 2).contiguous().relu_().view(-1)
            + x.view(-1)
            + (y.view(-1) if y.is_contiguous() else y.reshape(-1))
        )

    other = X.t().contiguous().t()
    assert_close(npucc.compile(flat, (X, X))(other, other), flat(other, other))
    program = npucc.compile(lambda x, y: y * x.stride(0), (X, X))
    assert_close(program(X, other), other * 3)


def test_an_offset_into_storage_needs_an_argument_at_its_start():
    program = npucc.compile(lambda x: x.as_strided((2,), (1,), 3) + 1, X[:3])
    assert_close(program(x=X[:3]), torch.tensor([4.0, 5.0]))
    with pytest.raises(InputError, match="no storage offset"):
        program(x=X[1:])


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((LINEAR, X, "cpu"), {}, OptionError, "kwargs .* did you mean target='cpu'"),
        ((torch.nn.Linear, X), {}, OptionError, "not the class Linear"),
        (("model.pt2",), {}, OptionError, "not a str"),
        ((LINEAR,), {}, OptionError, "missing a required argument: 'input'"),
        ((LINEAR, X), {"target": None}, OptionError, "target is a name"),
        ((LINEAR, X), {"dynamic_shapes": ({2: Dim.AUTO},)}, OptionError, "axis 2 of input"),
        ((LINEAR, X), {"dynamic_shapes": {"x": {0: Dim.AUTO}}}, CompileError, "dynamic_shapes"),
        ((LINEAR, X[:1]), {"dynamic_shapes": ({0: Dim("n")},)}, CompileError, "2 or more"),
        ((LINEAR, X.double()), {}, UnsupportedError, "dtype"),
        ((LINEAR, X.t()), {}, CompileError, "If it runs in eager"),
        ((lambda x: x if x.sum() > 0 else -x, X), {}, UnsupportedError, "branches on its data"),
        ((lambda x: x.numpy(), X), {}, CompileError, r"test_refusals.py:\d+.*strict=True"),
    ],
)
def test_a_misuse_names_its_cause(args, options, error, message):
    with pytest.raises(error, match=message):
        npucc.compile(*args, **options)


def test_a_big_endian_example():
    x = X.numpy().astype(">f4")
    np.testing.assert_array_equal(npucc.compile(torch.neg, x)(x), -x)


def test_threads_compile_at_once():
    models = [torch.nn.Linear(3, width) for width in range(2, 6)]
    with ThreadPoolExecutor(4) as pool:
        programs = list(pool.map(lambda model: npucc.compile(model, X), models))
    assert_close([program(X) for program in programs], [model(X) for model in models])


@pytest.mark.parametrize("function", [lambda x: x.mul_(2) + 1, lambda x: x.mul_(x.stride(1)) + 1])
def test_what_only_looks_like_an_array_is_refused(function):
    program = npucc.compile(function, X.clone(), dynamic_shapes=({0: torch.export.Dim("rows")},))
    unfit = [SimpleNamespace(shape=shape) for shape in (None, 3, ("a", "b"), (None, 3), (4, 3))]
    unfit += [torch.nn.UninitializedParameter(), torch._efficientzerotensor(4, 3), X.to_sparse()]
    for value in unfit:
        program(X.clone())
        with pytest.raises(InputError):
            program(value)


def test_a_written_buffer_that_shares_memory_is_named_as_the_cause():
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("both", torch.zeros(2, 4))
            self.register_buffer("keys", self.both[0])

        def forward(self, x):
            self.both.add_(x)
            return self.keys * 2

    with pytest.raises(UnsupportedError, match="shares memory"):
        npucc.compile(Cache(), (torch.ones(4),))
