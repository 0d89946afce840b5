"""`npucc.compile`, and the programs that it and `npucc.load` return."""

import collections
import dataclasses
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import npucc
from npucc.runtime.errors import InputError, KernelError, OptionError, UnsupportedError

Pair = collections.namedtuple("Pair", "total largest")


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    extra: torch.Tensor | None = None


torch.export.register_dataclass(Scores, serialized_type_name="test.Scores")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(program):
        program.save(tmp_path / "a model.npu")
        return npucc.load(tmp_path / "a model.npu")

    return save_and_load


def add_norm(x, residual):
    return F.layer_norm(x + residual, x.shape[-1:])


@pytest.fixture(scope="module")
def program():
    return npucc.compile(add_norm, (torch.ones(6, 10), torch.ones(6, 10)))


def test_tensors_give_tensors_and_arrays_give_arrays(program, reloaded):
    x, residual = torch.randn(2, 6, 10)
    for each in (program, reloaded(program), pickle.loads(pickle.dumps(program))):
        assert_close(each(x, residual), add_norm(x, residual))
        assert_close(each(residual=residual, x=x), add_norm(x, residual))
        assert_close(each(x.numpy(), residual.numpy()), add_norm(x, residual).numpy())


def test_any_strides_give_the_same_result(program):
    base = torch.randn(40, 40)
    tensors = [base[:6, :10], base[3:13, 1:7].T, base[0, :10].expand(6, 10), base[:12:2, :30:3]]
    tensors.append(torch._neg_view(base.flatten()[:60].view(6, 10)))
    for x in tensors * 2:
        assert_close(program(x, x), add_norm(x, x))
    plain = base[:6, :10].numpy().copy()
    misaligned = np.frombuffer(b"\0" + plain.tobytes(), np.float32, offset=1).reshape(6, 10)
    backwards = plain[::-1].copy()[::-1]
    for x in (np.asfortranarray(plain), plain.astype(">f4"), misaligned, backwards):
        np.testing.assert_array_equal(program(x, plain), program(plain, plain))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: (x,), r"takes \(x, residual\), but got 1"),
        (lambda x: (x, x, x), "but got 3"),
        (lambda x: (x, x[:5]), r"residual has shape \(5, 10\), but the program takes \(6, 10\)"),
        (lambda x: (x[None], x), "x has shape"),
        (lambda x: (x, x > 0), "residual has dtype bool, but the program takes float32"),
        (lambda x: (x, None), "residual must be a .*, not NoneType"),
        (lambda x: (x.tolist(), x), "x must be a .*, not list"),
    ],
)
@pytest.mark.parametrize("x", [torch.ones(6, 10), np.ones((6, 10), np.float32)], ids=type)
def test_wrong_arguments_are_refused(program, x, arguments, message):
    program(x, x)
    with pytest.raises(InputError, match=message):
        program(*arguments(x))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_tensors_without_host_memory_are_refused(program):
    x = torch.ones(6, 10)
    for other in (x.to("meta"), x.to_sparse(), x.to_sparse_csr(), TwoTensor(x, x.clone())):
        with pytest.raises(InputError, match="residual"):
            program(x, other)


def test_the_example_does_not_decide_how_inputs_may_lie():
    row = torch.ones(4).expand(3, 4)
    x, y = torch.randn(2, 3, 4)

    class Subtract(torch.nn.Module):
        def forward(self, x, y):
            return x - y

    assert_close(npucc.compile(Subtract(), (row, row))(x, y), x - y)
    exported = torch.export.export(Subtract(), (row, torch.ones(9, 9)[1:4, :8:2]))
    assert_close(npucc.compile(exported)(x, y), x - y)


def test_structure_is_kept(reloaded):
    def model(batch, scale, *, bias, mode):
        first, second = batch["images"]
        total = (first + second) * scale + bias
        return {"pair": Pair(total, total.amax()), "rest": [None, mode, (Scores(-total),)]}

    batch, bias = {"images": [torch.randn(3), torch.randn(3)]}, torch.randn(3)
    program = npucc.compile(model, (batch, 2.0), {"bias": bias, "mode": "fast"})
    expected = model(batch, 2.0, bias=bias, mode="fast")
    for each in (program, reloaded(program)):
        got = each(batch, 2.0, mode="fast", bias=bias)
        assert_close(got["pair"].largest, expected["pair"].largest)
        assert_close(got["rest"][2][0].logits, -expected["pair"].total)
        assert got["rest"][:2] == [None, "fast"]
        assert isinstance(got["rest"][2][0], Scores) == (each is program)
    for scale in (3.0, 2):
        with pytest.raises(InputError, match="scale was compiled in as 2.0"):
            program(batch, scale, bias=bias, mode="fast")
    with pytest.raises(InputError, match="batch.images must be a sequence of 2"):
        program({"images": [bias]}, 2.0, bias=bias, mode="fast")


def test_no_inputs_empty_inputs_and_results_that_are_inputs(reloaded):
    program = npucc.compile(lambda: torch.arange(5) * 2)
    assert_close(program(), torch.arange(5) * 2)
    np.testing.assert_array_equal(reloaded(program)(), [0, 2, 4, 6, 8])

    def model(empty, x, unused):
        return empty + 1, empty.sum(0), x, x, x.max(0)

    args = torch.ones(0, 3), torch.randn(2, 3), torch.tensor(1)
    program = npucc.compile(model, args)
    assert_close(program(*args), model(*args))
    assert npucc.check(program, model, args).passed
    assert_close(reloaded(program)(*args)[4].indices, model(*args)[4].indices)


def test_bfloat16_arrays(reloaded):
    x = torch.randn(4, 9).bfloat16()
    got = reloaded(npucc.compile(torch.relu, x))(x.float().numpy().astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(got.astype(np.float32), x.relu().float())


@pytest.mark.parametrize("target", ["cpu", "ascend910b"])
def test_weights_are_folded_and_are_the_programs_own(target, reloaded):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(500, 16))
            self.unused = torch.nn.Parameter(torch.randn(1000))
            self.register_buffer("shift", torch.randn(16), persistent=False)

        def forward(self, x):
            return x * self.table.mean(0) + self.shift

    model, x = Scaled(), torch.randn(8, 16)
    program, expected = npucc.compile(model, (x,), target=target), model(x)
    model.shift.zero_()
    assert_close(program(x), expected)
    assert_close(reloaded(program)(x), expected)
    assert sum(data.nbytes for data in program.artifact.constants.values()) == 2 * 16 * 4


def test_mutated_inputs():
    def model(x, y):
        return x.add_(y), y * 2

    program = npucc.compile(model, (torch.ones(3, 3), torch.ones(3, 3)))
    for x in (torch.zeros(3, 3), torch.zeros(3, 6)[:, ::2], np.zeros((3, 3), np.float32)):
        y = x + 5
        assert program(x, y)[0] is x
        assert (x == 5).all()
    x = torch.zeros(3, 3)
    assert program(x, x + 1)[0].resize_(4, 3) is x
    with pytest.raises(InputError, match="writes to x, which overlaps y"):
        program(x[:3], x[1:])
    windows = torch.zeros(5).unfold(0, 3, 1)
    for repeating in (x[0].expand(3, 3), windows, windows.numpy()[::-1]):
        with pytest.raises(InputError, match="broadcast or overlaps itself"):
            program(repeating, torch.ones(3, 3) if torch.is_tensor(repeating) else x.numpy())


def test_running_statistics_carry_on_through_calls_and_files(reloaded):
    model = torch.nn.BatchNorm1d(4).train()
    program = npucc.compile(model, (torch.ones(8, 4),))
    for _ in range(2):
        for x in torch.randn(2, 8, 4):
            assert_close(program(x), model(x))
        for name, buffer in model.named_buffers():
            assert_close(program.buffers[name], buffer.numpy())
        program = reloaded(program)


@pytest.mark.parametrize("target", ["cpu", "ascend910b"])
def test_dynamic_sizes(target, reloaded):
    def model(x, longer):
        centred = x - x.mean(0)
        return (centred + longer[1:, None]).softmax(1), x.shape[0] * x.shape[1]

    rows = Dim("rows", min=1, max=300)
    shapes = {0: rows, 1: Dim("columns", min=3, max=5000)}, {0: rows + 1}
    example = torch.ones(5, 7), torch.ones(6)
    program = reloaded(npucc.compile(model, example, target=target, dynamic_shapes=shapes))
    for rows, columns in [(5, 7), (1, 3), (300, 33), (2, 5000), (5, 7)]:
        args = torch.randn(rows, columns), torch.randn(rows + 1)
        assert_close(program(*args), model(*args))
    with pytest.raises(InputError, match=r"x.shape\[0\] is 301, outside its range 1..300"):
        program(torch.ones(301, 7), torch.ones(302))
    with pytest.raises(InputError, match=r"x.shape\[1\] is 2, outside"):
        program(torch.ones(5, 2), torch.ones(6))
    with pytest.raises(InputError, match="longer has shape"):
        program(torch.ones(5, 7), torch.ones(5))
    with pytest.raises(InputError, match="x has shape"):
        program(torch.ones(5), torch.ones(6))


def test_an_example_whose_strides_are_dynamic_too():
    class Product(torch.nn.Module):
        def forward(self, x, column):
            return x @ column

    example = torch.ones(8, 30)[:, :10], torch.ones(1, 20)[:, :10].t()
    shapes = [(Dim.AUTO, Dim.AUTO)] * 2
    program = npucc.compile(torch.export.export(Product(), example, dynamic_shapes=shapes))
    x, column = torch.randn(5, 33), torch.randn(33, 1)
    assert_close(program(x, column), x @ column)


def test_a_size_that_is_a_multiple():
    def model(x):
        return x.view(-1, 2).sum(1)

    shapes = ({0: 2 * Dim("pairs", min=1, max=50)},)
    program = npucc.compile(model, (np.ones(8, np.float32),), dynamic_shapes=shapes)
    for x in (torch.randn(2), torch.randn(100)):
        assert_close(program(x), model(x))
    for length in (0, 7, 102):
        with pytest.raises(InputError):
            program(torch.ones(length))


def test_sizes_that_would_take_another_branch_are_refused(reloaded):
    def model(x, count):
        return x[:, :1] * count if x.shape[0] % 2 == 0 else x

    shapes = {0: Dim.AUTO}, Dim.AUTO
    program = reloaded(npucc.compile(model, (torch.ones(4, 3), 5), dynamic_shapes=shapes))
    x = torch.randn(10, 3)
    assert_close(program(x, 9), model(x, 9))
    with pytest.raises(InputError, match=r"traced only for x.shape\[0\] % 2 == 0"):
        program(x[:9], 9)


def test_an_index_out_of_range_raises():
    program = npucc.compile(torch.nn.Embedding(5, 3), (torch.tensor([1, 2]),))
    with pytest.raises(KernelError):
        program(torch.tensor([1, 5]))


def test_unsupported_ops_are_listed_with_their_lines():
    def model(x):
        return torch.linalg.inv(x) + torch.linalg.matrix_exp(x)

    with pytest.raises(UnsupportedError, match=r"(?s)inv.*test_program.py.*matrix_exp"):
        npucc.compile(model, (torch.eye(3),))


@pytest.mark.parametrize(
    "options", [{"target": "gpu"}, {"cpu": "z80"}, {"target": "ascend910b", "cpu": "x86-64-v3"}]
)
def test_unknown_options_are_refused(options):
    with pytest.raises(OptionError):
        npucc.compile(torch.relu, (torch.ones(1),), **options)


def test_threads_and_a_spawned_process_share_a_program():
    def model(x):
        return x.softmax(0).softmax(1)

    inputs = np.random.default_rng(0).standard_normal((16, 300, 300), np.float32)
    program = npucc.compile(model, (torch.ones(300, 300),))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(program, inputs))
    assert_close(np.stack(results), torch.vmap(model)(torch.from_numpy(inputs)).numpy())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(program, (inputs[0],)), results[0])
