"""Corners of torch's semantics where a traced graph differs from eager, unless we take care.

Each scenario takes a function that compiles, and runs once with it and once with the identity.
"""

import functools

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_same, compiled, noise
from torch._dynamo.exc import BackendCompilerFailed
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from npucc.dynamo import host
from npucc.runtime.errors import FallbackWarning, InputError

pytestmark = pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")
compile_ = functools.partial(torch.compile, backend="npucc")

LIBRARY = torch.library.Library("test_semantics", "DEF")
LIBRARY.define("same(Tensor x) -> Tensor")
LIBRARY.impl("same", lambda x: x, "CPU")
torch.library.register_fake("test_semantics::same", torch.empty_like, lib=LIBRARY)
LIBRARY.define("tail(Tensor(a) x) -> Tensor(a)")
LIBRARY.impl("tail", lambda x: x[1:], "CompositeExplicitAutograd")


@torch.library.custom_op("test_semantics::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(1).add_(x.clone())


class Tagged(torch.Tensor):
    pass


def leaf(*shape):
    return noise(*shape).requires_grad_()


def scenario(function):
    def test():
        results = []
        for prepare in (compile_, lambda function: function):
            torch.manual_seed(0)
            results.append(function(prepare))
        assert_same(*results)

    return test


@scenario
def test_a_write_under_no_grad_lets_gradients_through(prepare):
    def clip(hidden):
        with torch.no_grad():
            hidden[1:].clamp_(-1, 1)
        return hidden * 3

    weight = leaf(4)
    hidden = weight * 2
    (prepare(clip)(hidden) + hidden).sum().backward()
    return hidden, weight.grad


@pytest.mark.parametrize("has_history", [False, True])
def test_the_backward_pass_sees_an_input_as_it_was_before_a_write(has_history):
    def function(weight, state):
        y = (weight * (state.t() * 2 + 1)).sin()
        state.add_(1)
        return y

    def run(prepare):
        weight = leaf(3, 3)
        prepare(function)(weight, weight * 2 if has_history else noise(3, 3)).sum().backward()
        return weight.grad

    scenario(run)()


@scenario
def test_an_assignment_to_data(prepare):
    def function(weight, x):
        before = x @ weight.t()
        weight.data = weight.data.clamp(-0.2, 0.2)
        return before + x @ weight

    weight, x = leaf(4, 4), leaf(2, 4)
    prepare(function)(weight, x).sum().backward()
    return weight, weight.grad, x.grad


@scenario
def test_inputs_are_read_before_they_are_written(prepare):
    def swap(a, b):
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)
        return kept + 1

    a, b = noise(4), noise(4)
    return prepare(swap)(a, b), a, b


def test_autograd_notices_a_compiled_write():
    x = noise(3)
    y = (leaf(3) * x).sum()
    compiled(lambda x: x.mul_(2).sum())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@scenario
def test_the_backward_pass_runs_outside_autocast(prepare):
    def precise(x, weight):
        with torch.autocast("cpu", enabled=False):
            return x @ weight

    weight = leaf(8, 4)
    with torch.autocast("cpu"):
        y = prepare(precise)(noise(4, 8), weight)
    y.backward(noise(4, 4))
    return weight.grad


@scenario
def test_any_backward_pass_may_be_retained_batched_or_dual(prepare):
    run, x = prepare(lambda x: (x @ x).tanh() @ x), leaf(2, 2)
    run(x).sum().backward()
    gradient = functools.partial(torch.autograd.grad, run(x), x, retain_graph=True)
    with forward_ad.dual_level():
        (dual,) = gradient(forward_ad.make_dual(noise(2, 2), noise(2, 2)))
        tangent = forward_ad.unpack_dual(dual).tangent
    return gradient(noise(2, 2)), gradient(noise(3, 2, 2), is_grads_batched=True), tangent


def test_a_second_derivative_is_refused_and_never_taken_for_zero():
    def function(x):
        return (torch.eye(2) @ x).tanh().sum()

    run, x = compile_(function), leaf(2)
    gradients = [torch.autograd.grad(each(x * 2), x, create_graph=True) for each in (run, function)]
    assert_same(*gradients)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.functional.hessian(run, x)
    inner = x.exp()
    (gradient,) = torch.autograd.grad(run(inner * 2), inner, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad((gradient * inner).sum(), inner)


@scenario
def test_a_tangent_survives_a_function_that_was_compiled_without_one(prepare):
    run = prepare(lambda x: x.sin() * 3)
    run(noise(3))
    with forward_ad.dual_level():
        plain, x = run(noise(3)), forward_ad.make_dual(noise(3), noise(3))
        return plain, forward_ad.unpack_dual(run(x) + x).tangent


@scenario
def test_compiled_autograd(prepare):
    weight = leaf(3, 3)
    with torch._dynamo.config.patch(compiled_autograd=True):
        prepare(lambda x: (x @ weight).tanh().sum().backward())(noise(2, 3))
    return weight.grad


@scenario
def test_a_write_through_idle_dropout_in_a_checkpoint(prepare):
    def block(x):
        hidden = x * 2
        F.dropout(hidden, training=False).mul_(2)
        return hidden + 1

    return prepare(lambda x: checkpoint(block, x, use_reentrant=False))(leaf(3))


@pytest.mark.parametrize("wrap", [lambda x: TwoTensor(x, x * 1), lambda x: x.as_subclass(Tagged)])
def test_subclasses_may_overlap_on_a_later_call(wrap):
    def run(prepare):
        step = prepare(lambda target, other: (target.add_(10), other * 2)[1])
        step(wrap(noise(4)), noise(4))
        x = noise(4)
        return step(wrap(x), x[:]).tolist(), x

    scenario(run)()


@scenario
def test_what_falls_back_in_a_graph_does_so_op_by_op(prepare):
    def function(head, x):
        head.sub_(20)
        return torch.fft.rfft(x).abs(), torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    x = torch.arange(12.0)
    return prepare(function)(x[:8], x[4:]), x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: accumulate(x[1:], x[:-1]),
        lambda x: accumulate(x[1:], torch.ones(3)),
        lambda x: torch.ops.test_semantics.same(x).add_(1) * x,
        lambda x: torch.ops.test_semantics.tail(x).add_(1) * 2,
    ],
)
def test_custom_ops_share_memory_as_in_eager(function):
    def run(prepare):
        step, x = prepare(function), noise(12)
        return step(x[:4]), step(x[6:10]), x

    scenario(run)()


@pytest.mark.parametrize(
    "unused",
    [
        lambda table, ids: table[ids].sum(),
        lambda table, ids: table.gather(0, ids).mul_(2),
        lambda table, ids: ids // (ids - 7),
        lambda table, ids: F.binary_cross_entropy(ids / 4, ids / 8),
        lambda table, ids: F.binary_cross_entropy(ids / 8, ids / 4),
        lambda table, ids: table[:, None][:, :0].index_select(0, ids),
        lambda table, ids: F.embedding(ids, table[:, None][:, :0]),
        lambda table, ids: torch._assert_async(ids.max() < 3),
    ],
)
def test_an_unused_op_still_refuses_bad_data(unused):
    run = compiled(lambda table, ids: (unused(table, ids), table + 1)[1])
    table = noise(3)
    assert_same(run(table, torch.tensor([0, 2])), table + 1)
    with pytest.raises(RuntimeError):
        run(table, torch.tensor([0, 7]))


def test_an_op_that_gives_only_its_shape_still_refuses_bad_data():
    with pytest.raises(RuntimeError, match="out of range"):
        compiled(lambda table, ids: torch.ones_like(table[ids]))(noise(3), torch.tensor([7]))


@scenario
def test_an_unused_random_op_still_draws(prepare):
    return prepare(lambda x: (torch.rand(3), F.dropout(x), x + torch.rand(3))[2])(noise(3))


@pytest.mark.parametrize("nbytes", [0, 24])
def test_a_storage_that_is_too_small_is_refused(nbytes):
    run, x = compiled(lambda x: x + 1), noise(8)[4:]
    run(x)
    x.untyped_storage().resize_(nbytes)
    with pytest.raises(InputError, match=f"32 bytes, but its own has {nbytes}"):
        run(x)
    x.untyped_storage().resize_(32)
    assert_same(run(x.fill_(1)), x + 1)


@scenario
def test_a_graph_may_allocate_and_free_a_storage(prepare):
    def gathered(weight, shard):
        weight.untyped_storage().resize_(16)
        y = weight.copy_(shard) * 2
        weight.untyped_storage().resize_(0)
        return y

    weight = noise(4)
    weight.untyped_storage().resize_(0)
    return prepare(gathered)(weight, noise(4))


@scenario
def test_lazy_and_opaque_tensors(prepare):
    run = prepare(lambda x: x * 2)
    negated, zero = noise(3, dtype=torch.complex64).conj().imag, torch._efficientzerotensor(3)
    return [(run(x).to_dense() + 1).contiguous() for x in (negated, zero, noise(3).to_mkldnn())]


@scenario
def test_a_jagged_tensor(prepare):
    x = torch.nested.nested_tensor([noise(2, 4), noise(3, 4)], layout=torch.jagged)
    return prepare(lambda x: F.gelu(x) * 2)(x).values()


@pytest.mark.filterwarnings("error:(?s).*a whole graph")
@scenario
def test_a_bool_that_depends_on_data(prepare):
    def function(x):
        positive = (x > 0).all().item()
        return x * positive, positive

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        return [prepare(function)(x) for x in (torch.ones(2), -torch.ones(2))]


def test_a_dimension_stays_dynamic_after_a_graph_break():
    def function(x):
        hidden = x + 1
        torch._dynamo.graph_break()
        return hidden * 2

    run, x = compile_(function, mode="max-autotune"), noise(6)
    torch._dynamo.mark_dynamic(x, 0)
    run(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(run(torch.ones(9)), torch.full((9,), 4.0))


def test_a_fault_in_the_compiler_leaves_both_passes_to_eager(monkeypatch):
    monkeypatch.setattr(host, "compile_region", lambda *_: {}["lost"])
    x = leaf(3)
    with pytest.warns(FallbackWarning, match="KeyError: 'lost'") as caught:
        compile_(lambda x: x.sin() + x.i0())(x).sum().backward()
    assert len(caught) == 2
    assert_same(x.grad, x.cos() + torch.special.i1(x))
    with pytest.raises(BackendCompilerFailed, match="CompileError.*KeyError"):
        compiled(lambda x: x + 1)(x)
