"""A program holds each weight once, and computes no row that nobody reads."""

import pytest
import torch
import torch.nn.functional as F
import vendor
from agreement import TARGETS, assert_agrees, assert_same, noise

import npucc


class Tied(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.table = torch.nn.Embedding(1001, 70, dtype=dtype)

    def forward(self, ids):
        return self.table(ids) / 8 @ self.table.weight.T


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 9])
def test_a_table_is_looked_up_in_its_panels(rows, dtype):
    model, ids = Tied(dtype).requires_grad_(False), torch.tensor([1000, 0, 63, 64, 5, 6, 7, 8, 9])
    program = npucc.compile(model, (ids[:rows],))
    assert_same(program(ids[:rows]), model(ids[:rows]))
    assert len(program.plan.constants) == 1


@pytest.mark.parametrize(("target", "precision"), [*zip(TARGETS, [None] * 2), ("cpu", "int8")])
def test_a_table_that_one_method_looks_up_and_another_multiplies(target, precision):
    table, head = torch.nn.Embedding(3000, 128), torch.nn.Linear(128, 3000, bias=False)
    head.weight = table.requires_grad_(False).weight
    calls = {"embed": (table, (torch.tensor([2999, 0, 70]),)), "score": (head, (noise(5, 128),))}
    methods = {name: torch.export.export(*call) for name, call in calls.items()}
    program = npucc.compile(methods, target=target, precision=precision)
    for name, (module, args) in calls.items():
        error = (program[name](*args) - module(*args)).norm() / module(*args).norm()
        assert error < (0.02 if precision else 1e-6)
    assert program.artifact.weight_bytes < table.weight.nbytes * (0.3 if precision else 1.01)


SLICES = {
    "last": lambda x, w: (x @ w).softmax(-1)[:, -1],
    "tail": lambda x, w: (x.cumsum(1) @ w).relu()[0, -2:],
    "strided": lambda x, w: (x @ w)[..., 1::5] + 1,
    "two readers": lambda x, w: (y := (x @ w).exp())[:, 0] + y[:, 1],
    "padded": lambda x, w: F.pad((x @ w)[:, :1], (0, 0, 1, 1)),
}


@pytest.mark.parametrize("name", SLICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_slices_of_results(name, dynamic):
    assert_agrees(SLICES[name], noise(3, 9, 8), noise(8, 20) / 4, dynamic=dynamic)


@pytest.mark.parametrize("target", TARGETS)
def test_only_the_last_row_is_computed(target):
    rows = torch.export.Dim("rows", min=1)
    layer = torch.nn.Linear(32, 4096).requires_grad_(False)
    last = torch.nn.Sequential(layer)
    last.register_forward_hook(lambda module, args, result: result[-1])
    program = npucc.compile(last, (noise(5, 32),), dynamic_shapes=({0: rows},), target=target)
    x = noise(300, 32)
    assert_same(program(x), last(x))
    assert program.plan.layout([300]).arena_bytes < 4 * 4096 * 4


class Cached(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(128, width) for width in (128, 64, 64))
        self.register_buffer("keys", torch.zeros(1, 1, 512, 64))
        self.register_buffer("values", torch.zeros(1, 1, 512, 64))

    def forward(self, x, start):
        q, k, v = (
            f(x).unflatten(1, (-1, 64)).transpose(0, 1)[None] for f in (self.q, self.k, self.v)
        )
        at = start + torch.arange(x.shape[0])
        self.keys[:, :, at], self.values[:, :, at] = k, v
        seen = torch.arange(512) <= at[:, None]
        return F.scaled_dot_product_attention(q, self.keys, self.values, seen, enable_gqa=True)


@pytest.mark.parametrize("target", TARGETS)
def test_one_token_has_a_plan_of_its_own_on_the_same_weights(target):
    model, tokens = Cached().requires_grad_(False), torch.export.Dim("tokens", min=1, max=500)
    args = noise(7, 128), torch.tensor(0)
    program = npucc.compile(model, args, dynamic_shapes=({0: tokens}, None), target=target)
    start = 0
    for count in 1, 254, 1, 1, 2, 1:
        args, start = (noise(count, 128), torch.tensor(start)), start + count
        torch.testing.assert_close(program(*args), model(*args))
    assert [plan.sizes[0].upper for plan in program.method().plans] == [1, 500]
    stored = sum(each.nbytes for each in program.artifact.constants.values())
    assert stored < 1.1 * sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("after", [torch.nn.ReLU(), torch.nn.GELU()])
def test_one_row_and_many_share_their_weights_on_the_cube(after, dtype):
    model = torch.nn.Sequential(torch.nn.Linear(1100, 203), after).to(dtype).requires_grad_(False)
    rows = {"one": noise(1, 1100, dtype=dtype), "many": noise(5, 1100, dtype=dtype)}
    methods = {name: torch.export.export(model, (x,)) for name, x in rows.items()}
    program = npucc.compile(methods, target="ascend910b")
    for name, x in rows.items():
        assert_same(program[name](x), model(x))
    assert len(program.artifact.constants) == 2
    for kernel in program["one"].plan.kernels:
        vendor.accepted(kernel)


class OnWeights(torch.nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(noise(*shape) / 8 for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.weights)


ONE_LAUNCH = {
    "a depthwise filter": (
        lambda x, w: F.conv2d(x, w, padding=1, groups=512),
        (2, 512, 6, 6),
        [(512, 1, 3, 3)],
    ),
    "a dynamic slice of a table": (
        lambda x, p, w: x + ((p @ w).tanh() @ w)[: x.shape[0]],
        (8, 64),
        [(64, 64)] * 2,
    ),
    "factors of low rank": (lambda x, u, v: x @ (u @ v), (2, 256), [(256, 48), (48, 256)]),
    "resized positions": (
        lambda x, p: x + F.interpolate(p, size=(20, 20), mode="bicubic"),
        (2, 96, 20, 20),
        [(1, 96, 14, 14)],
    ),
}


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_work_on_weights_costs_a_call_nothing(name):
    function, shape, shapes = ONE_LAUNCH[name]
    model, x = OnWeights(function, *shapes).requires_grad_(False), noise(*shape)
    program = npucc.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("n", max=60)},))
    torch.testing.assert_close(program(x), model(x))
    (launch,) = program.plan.launches
    assert len(launch.operands) == 2
