"""Large results reuse memory, but never memory that anyone can still reach."""

import numpy as np
import pytest
import torch
from handmade import add_three

from npucc.runtime import memory
from npucc.runtime.arrays import Form, NumpyArrays
from npucc.runtime.expressions import Evaluator
from npucc.tensors import Tensors


def allocator(arrays, rows=512):
    return arrays.allocator(Form("result", "float32", (rows, 256), (256, 1), rows * 1024))


@pytest.fixture(autouse=True)
def empty_pool():
    memory.release_idle()


@pytest.mark.parametrize("kind", [NumpyArrays, Tensors])
def test_a_dropped_result_is_reused_with_its_contents(kind):
    allocate = allocator(kind())
    allocate()[:] = 7
    litter = allocator(kind(), rows=513)()
    litter[:] = 0
    assert (allocate() == 7).all()


@pytest.mark.parametrize(
    ("kind", "hold"),
    [
        (NumpyArrays, lambda array: array),
        (NumpyArrays, lambda array: array[3:].T[1]),
        (NumpyArrays, memoryview),
        (NumpyArrays, torch.from_numpy),
        (Tensors, lambda tensor: tensor),
        (Tensors, lambda tensor: tensor[3:].T[1]),
        (Tensors, torch.Tensor.detach),
        (Tensors, torch.Tensor.numpy),
        (Tensors, torch.Tensor.untyped_storage),
        (Tensors, torch.Tensor.__dlpack__),
        (Tensors, lambda tensor: tensor * torch.ones((), requires_grad=True)),
    ],
)
def test_memory_that_is_held_is_not_reused(kind, hold):
    arrays = kind()
    allocate = allocator(arrays)
    result = allocate()
    address, holder = arrays.address_of(result), hold(result)
    del result
    assert arrays.address_of(allocate()) != address
    del holder


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,  # which forbids resizing
        lambda tensor: tensor.resize_(1 << 20),
        lambda tensor: tensor.untyped_storage().resize_(0),
    ],
)
def test_a_result_is_an_ordinary_tensor_whatever_was_done_to_the_last(change):
    allocate = allocator(Tensors())
    change(allocate().add_(1))
    result = allocate()
    storage = result.untyped_storage()
    assert (storage.nbytes(), storage.resizable(), result.is_shared()) == (512 << 10, True, False)
    assert (result._version, result._base) == (0, None)


@pytest.mark.parametrize("modes", [(True, False), (False, True)])
def test_a_result_is_an_inference_tensor_only_in_inference_mode(modes):
    allocate = allocator(Tensors())
    for mode in modes:
        with torch.inference_mode(mode):
            assert allocate().add_(1).is_inference() == mode


@pytest.mark.parametrize("kind", [NumpyArrays, Tensors])
def test_results_are_aligned(kind):
    arrays = kind()
    results = [allocator(arrays, rows)() for rows in (1, 2, 3, 5, 300, 5000)]
    assert not any(arrays.address_of(result) % 64 for result in results)


def test_idle_memory_is_bounded_when_sizes_keep_changing():
    for rows in range(8192, 8292):
        allocator(NumpyArrays(), rows)()
    held = sum(nbytes * len(blocks) for (_, nbytes), blocks in memory._blocks.items())
    assert held < 48 << 20


def test_phases_that_take_turns_do_not_free_each_others_memory(monkeypatch):
    made, fresh = [], memory._fresh
    monkeypatch.setattr(memory, "_fresh", lambda *key: made.append(key) or fresh(*key))
    for _ in range(3):
        made.clear()
        for rows in (20_000, 21_000):
            results = [allocator(NumpyArrays(), rows + n)() for n in (0, 0, 1)]
            del results
    assert not made


def test_idle_memory_is_freed_with_a_program():
    function = add_three()
    function(np.arange(100_000))
    assert memory._blocks
    del function
    assert not any(block.is_idle() for blocks in memory._blocks.values() for block in blocks)


def test_expressions_are_arithmetic_and_nothing_else():
    values = Evaluator([10, 3])
    assert values.each([4, "(s0 + s1 - 1) // s1", "min(s0, math.ceil(s1 / 2))"]) == (4, 4, 2)
    for text in ["open('x')", "s0.real", "math.__loader__", "[s0]", "(lambda: 0)()"]:
        with pytest.raises(ValueError, match="not arithmetic"):
            values[text]
