"""`run_op`, which compiles one aten op at a time."""

import pytest
import torch
from agreement import assert_same, noise

from npucc.dialects.targets import Target
from npucc.dynamo.single_ops import OpByOp, compiled_op, run_op
from npucc.runtime.errors import FallbackWarning, UnsupportedError

aten = torch.ops.aten
CPU = Target.parse("cpu")


def test_functional_in_place_and_out_forms():
    x, out = noise(3, 4), torch.empty(0)
    expected = x.norm(dim=1), x * 2, x.max(0)
    with OpByOp(CPU, fallback=False):
        best = x.max(0)
        assert torch.norm(x, dim=1, out=out) is out
        assert x.add_(x) is x
    assert_same((out, x, best), expected)


def test_a_new_float_does_not_compile_again():
    x = noise(5)
    run_op(aten.add.Tensor, (x, x), {"alpha": 0.5}, CPU)
    compiles = compiled_op.cache_info().misses
    assert_same(run_op(aten.add.Tensor, (x, x), {"alpha": -0.3}, CPU), x - 0.3 * x)
    assert compiled_op.cache_info().misses == compiles


def test_equal_numbers_of_different_types_do_not_share_a_kernel():
    x = torch.tensor([True, False])
    for other in (True, 1, 1.0):
        assert_same(run_op(aten.mul.Tensor, (x, other), {}, CPU), x * other)


def test_an_op_that_cannot_be_traced_falls_back():
    x = noise(7)
    with pytest.warns(FallbackWarning, match="aten.nonzero"):
        assert_same(run_op(aten.nonzero.default, (x,), {}, CPU), x.nonzero())
    with pytest.raises(UnsupportedError, match="aten.nonzero"):
        run_op(aten.nonzero.default, (x,), {}, CPU, fallback=False)


def test_complex_numbers_are_refused():
    with pytest.raises(UnsupportedError, match="does not support complex numbers"):
        run_op(aten.abs.default, (noise(3, dtype=torch.complex64),), {}, CPU)


def test_an_op_that_only_eager_accepts_falls_back():
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.ones(3)
    optimizer = torch.optim.SGD([weight], lr=0.25, fused=True)
    with pytest.warns(FallbackWarning, match="_fused_sgd_"), OpByOp(CPU, fallback=True):
        optimizer.step()
    assert weight.tolist() == [0.75] * 3


@pytest.mark.filterwarnings("error::npucc.runtime.errors.FallbackWarning")
@pytest.mark.parametrize("fallback", [False, True])
def test_wrong_arguments_give_eagers_error_and_no_warning(fallback):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        run_op(aten.mm.default, (noise(2, 3), noise(2, 3)), {}, CPU, fallback)
