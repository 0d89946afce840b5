"""A graph from Dynamo that is found in the cache behaves as one that was just compiled."""

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_same, noise

from npucc.runtime.errors import FallbackWarning, KernelError

pytestmark = pytest.mark.usefixtures("reads")


def anew(function, dynamic=False, **options):
    """As in a new process."""
    torch.compiler.reset()
    return torch.compile(function, backend="npucc", dynamic=dynamic, options=options)


def writes_and_views(x, y):
    x.mul_(2)
    return x[1], x + y


def draws(x, y):
    return F.dropout(x, 0.5) + torch.rand_like(y) + torch.tensor([1.0, 2.0, 3.0])


def branches(x, y):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))


def numbers(x, y):
    return (x + 1).flatten()[: x.shape[0] // 2 + 1], x.shape[0] * 3, (y * 2).t()


@pytest.mark.parametrize("function", [writes_and_views, draws, branches, numbers])
def test_a_hit_gives_eagers_results(function, reads):
    def run(function):
        torch.manual_seed(1)
        x, y = noise(4, 3), noise(4, 3)
        return function(x, y), x

    run(anew(function, dynamic=function is numbers))
    assert "trace miss" in reads()
    assert_same(run(anew(function, dynamic=function is numbers)), run(function))
    assert reads() == {"trace hit"}


def test_a_hit_has_both_passes_and_still_refuses_what_it_must(reads):
    def loss(x):
        return (x.sin() * x).sum()

    x = noise(5).requires_grad_()
    anew(loss)(x).backward()
    reads()
    result = anew(loss)(x)
    for _ in range(2):
        assert_same(torch.autograd.grad(result, x, retain_graph=True), (x.grad,))
    assert reads() == {"trace hit"}
    with pytest.warns(FallbackWarning, match="batched"):
        ones = torch.ones(2)
        (rows,) = torch.autograd.grad(result, x, ones, retain_graph=True, is_grads_batched=True)
    assert_same(rows[1], x.grad)
    (first,) = torch.autograd.grad(result, x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(first.sum(), x)


def test_a_hit_has_the_guards_that_tracing_added(reads):
    def halves(x):
        return x.unfold(0, 4, 2).contiguous().sum(1), x.view(-1, 2) + 1

    def compiles(sizes):
        fast, counts = anew(halves, dynamic=True), []
        for size in sizes:
            x = noise(size)
            assert_same(fast(x), halves(x))
            counts.append(reads())
        return counts

    cold, warm = compiles([12, 20, 4]), compiles([12, 20, 4])
    assert list(map(bool, cold)) == [True, False, True]
    assert warm == [{"trace hit"}, set(), {"trace hit"}]


def test_floats_that_vary_are_not_taken_for_the_first_ones():
    def norms(x, scale, order):
        return torch.linalg.vector_norm(x * scale, order)

    for _ in range(2):
        fast, x = anew(norms, dynamic=True), noise(9)
        for numbers in ((0.5, 3.0), (2.5, 3.0), (0.5, 1.5)):
            assert_same(fast(x, *numbers), norms(x, *numbers))


def test_an_optimizers_step_hits(reads):
    def stepped(prepare):
        weight = torch.nn.Parameter(torch.ones(4))
        weight.grad, optimizer = torch.arange(4.0), torch.optim.Adam([weight], lr=0.1)
        optimizer.step()
        prepare(optimizer.step)()
        return weight.detach()

    stepped(anew)
    reads()
    assert_same(stepped(anew), stepped(lambda step: step))
    assert reads() == {"trace hit"}


def test_a_hit_names_the_same_lines_and_warns_again(reads):
    def risky(table, index):
        return table[index]

    def partly_eager(x):
        return torch.linalg.det(x + 1)

    seen = []
    for _ in range(2):
        with pytest.raises(KernelError) as error:
            anew(risky)(noise(3), torch.tensor([7]))
        with pytest.warns(FallbackWarning) as warned:
            anew(partly_eager)(noise(3, 3))
        seen.append((str(error.value), [str(each.message) for each in warned], reads()))
    assert seen[0][:2] == seen[1][:2]
    assert seen[1][2] == {"trace hit", "trace miss", "plan hit"}


def test_inputs_that_overlap_do_not_take_the_entry_of_those_that_do_not():
    anew(writes_and_views)(noise(4, 3), noise(4, 3))
    ours, theirs = (torch.arange(15.0).view(5, 3) for _ in range(2))
    assert_same(
        anew(writes_and_views)(ours[:4], ours[1:]), writes_and_views(theirs[:4], theirs[1:])
    )


def test_settings_are_part_of_the_key():
    def scaled(x, y):
        return x * 0.1, y @ y

    x, y = torch.arange(3), torch.ones(2, 2)
    anew(scaled)(x, y)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(anew(scaled)(x, y), scaled(x, y))
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.autocast("cpu"):
        assert_same(anew(scaled)(x, y), scaled(x, y))
    assert anew(scaled)(x, y.requires_grad_())[1].requires_grad


def test_code_that_the_graph_only_names_is_traced_every_time():
    factor = [2]

    @torch.compiler.allow_in_graph
    def opaque(x):
        return x * factor[0]

    with torch.library._scoped_library("cached", "FRAGMENT") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x * factor[0], "CompositeImplicitAutograd")
        for factor[0] in (2, 3):
            for function in (lambda x: opaque(x), lambda x: torch.ops.cached.scale(x)):
                assert anew(function)(torch.ones(1)).item() == factor[0]
