"""What `torch.compile(backend="npucc")` promises beyond the value of each op."""

import threading

import pytest
import torch
import torch.nn.functional as F
from agreement import TARGETS, assert_agrees, assert_gradients_agree, assert_same, compiled, noise
from torch._dynamo.exc import BackendCompilerFailed

from npucc.dynamo import regions
from npucc.runtime.errors import FallbackWarning


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def partly_supported(x):
    special = (x * 2).i0()
    return special.relu() + torch.special.i1(x), special[1]


def test_one_warning_names_every_op_that_runs_in_eager():
    x = noise(3, 4)
    with pytest.warns(FallbackWarning) as caught:
        assert_same(torch.compile(partly_supported, backend="npucc")(x), partly_supported(x))
    (warning,) = [each for each in caught if each.category is FallbackWarning]
    assert all(part in str(warning.message) for part in ("aten.i0", "aten.special_i1", __file__))


def test_without_fallback_an_unsupported_op_is_an_error():
    with pytest.raises(BackendCompilerFailed, match=r"(?s)aten\.i0.*aten\.special_i1"):
        compiled(partly_supported)(noise(3, 4))


@pytest.mark.parametrize(
    ("target", "dtype", "message"),
    [("ascend910b", torch.float64, "torch.float64"), ("cpu", torch.complex64, "complex numbers")],
)
def test_a_dtype_that_the_target_lacks_is_refused_by_name(target, dtype, message):
    with pytest.raises(BackendCompilerFailed, match=f"{target} does not support {message}"):
        compiled(lambda x: x + x, target)(noise(3, dtype=dtype))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"taget": "cpu"}}, "unknown options"),
        ({"options": {"target": "tpu"}}, "unknown target"),
        ({"options": {"fallback": "no"}}, "True or False"),
        ({"mode": "fastest"}, "unknown mode"),
    ],
)
def test_bad_options_are_errors(settings, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend="npucc", **settings)(noise(2))


@pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")
def test_random_ops_draw_eagers_numbers_in_eagers_order():
    def function(x):
        return F.dropout(x.exp(), 0.5) + torch.rand(8), torch.randn(3) * 2

    x, results = noise(8), []
    for variant in (torch.compile(function, backend="npucc"), function):
        torch.manual_seed(1)
        results.append(variant(x))
    assert_same(*results)


@pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")
def test_sizes_and_numbers_that_depend_on_data():
    def function(x):
        kept = x[x > 0]
        return (kept - kept.mean()).exp() * x.max().item() + x.argmax().item()

    run = torch.compile(function, backend="npucc", fullgraph=True)
    for x in (noise(9), noise(9), -torch.ones(9)):
        assert_same(run(x), function(x))


def test_a_returned_view_of_an_input_is_no_copy():
    x = noise(4, 6)
    row, turned, fresh = compiled(lambda x: (x[1], x.t(), x * 1))(x)
    assert shares_memory(row, x) and shares_memory(turned, x) and not shares_memory(fresh, x)
    assert_same((row, turned), (x[1], x.t()))


def test_as_strided_counts_from_the_start_of_the_storage_on_every_call():
    def function(x):
        return x.as_strided((2, 2), (2, 1), 3) * 2, x.as_strided((2, 2), (1, 2)) * 2

    run, storage = compiled(function), noise(10)
    for x in (storage[:8], storage[2:]):
        assert_same(run(x), function(x))


def test_results_alias_each_other_as_in_eager():
    def function(x):
        y = x + 1
        return y, y[1:].t(), x + 1

    whole, part, other = compiled(function)(noise(3, 4))
    assert shares_memory(whole, part) and not shares_memory(whole, other)
    assert part.storage_offset() == 4


def test_writes_reach_the_inputs():
    def function(x, out):
        x[1].mul_(2)
        x.diagonal().add_(1)
        torch.sum(x, 0, out=out)
        return x[2:]

    assert_agrees(function, noise(5, 4)[1:], noise(4))
    assert_agrees(function, noise(7, 6)[2:, 1:], noise(5), dynamic=True)


def test_a_write_through_idle_dropout_reaches_the_input():
    dropout = torch.nn.Dropout2d().eval()
    assert_agrees(lambda x: torch.dropout(dropout(x), 0.0, True).mul_(2).sum(), noise(1, 2, 3, 3))


@pytest.mark.parametrize("first_shift", [6, 2])
def test_inputs_may_overlap_on_any_call(first_shift):
    def function(written, read):
        return written.add_(read.sum()) * read

    run = compiled(function)
    for shift in (first_shift, 3, 0, 6):
        ours, theirs = torch.arange(12.0), torch.arange(12.0)
        got = run(ours[:6], ours[shift : shift + 6])
        assert_same((got, ours), (function(theirs[:6], theirs[shift : shift + 6]), theirs))


def test_running_statistics_and_changed_weights():
    ours, theirs = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    run = compiled(ours)
    for training in (True, True, False):
        x = noise(4, 3, 5) + 2
        for module in (ours, theirs):
            module.train(training).weight.data.mul_(1.5)
        assert_same((run(x), ours.state_dict()), (theirs(x), theirs.state_dict()))


def test_graph_breaks():
    def function(x):
        y = x.softmax(0)
        return y * 2 if y[0] > y[1] else y - 1

    run = torch.compile(function, backend="npucc", options={"fallback": False})
    for x in (torch.tensor([1.0, 2.0]), torch.tensor([2.0, 1.0])):
        assert_same(run(x), function(x))


def test_autocast():
    def function(x, weight):
        return F.mse_loss(F.linear(x, weight), x), x @ weight

    with torch.autocast("cpu"):
        x, weight = noise(4, 4), noise(4, 4)
        assert_agrees(function, x, weight)


def test_no_grad_inside_the_function_is_kept():
    def function(x):
        with torch.no_grad():
            return x * 2

    assert not compiled(function)(noise(3).requires_grad_()).requires_grad


@pytest.mark.parametrize("target", TARGETS)
def test_one_compile_serves_every_size_and_number(target):
    def function(x, shift, scale):
        pooled = F.avg_pool1d(x.softmax(1), 3, 2, ceil_mode=True).flatten()
        return (
            F.max_pool2d(x[None], 2, return_indices=True),
            pooled * scale + shift,
            x[:, -2:].argmax(0),
            x > scale,
            x.sum(1) / x.shape[1] ** 0.5 + x.shape[0] / 3,
        )

    run = compiled(function, target, dynamic=True)
    run(noise(6, 8), 5, 0.5)
    with torch.compiler.set_stance("fail_on_recompile"):
        for args in [(noise(4, 10), -7, 1.25), (noise(5, 134), 9, -3.0)]:
            assert_same(run(*args), function(*args))


def test_gradients_with_dynamic_sizes():
    def function(x, weight):
        return F.max_pool2d(F.layer_norm(x, (6,), weight), 2, dilation=(2, 1))[:, 1:].flatten(1)

    assert_gradients_agree(function, noise(3, 5, 6), noise(6), dynamic=True)


def test_saved_tensors_may_come_back_with_other_strides():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.t().contiguous(), torch.t):
        assert_gradients_agree(lambda x, y: (x * y).sum(), noise(3, 4), noise(3, 4))


def test_calls_from_several_threads():
    run, inputs, results = compiled(lambda x: x.softmax(1)), noise(4, 64, 33), {}
    run(inputs[0])

    def work(number):
        results[number] = [run(inputs[number]) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number, x in enumerate(inputs):
        assert_same(torch.stack(results[number]), x.softmax(1).repeat(50, 1, 1))


def test_a_long_chain_of_views_needs_no_deep_recursion():
    def function(x):
        for _ in range(600):
            x = x.t()
        return x + 1

    assert_agrees(function, noise(2, 3))


@pytest.mark.parametrize(("target", "cores"), [("cpu", None), ("cpu,cores=7", 7)])
def test_a_cpu_has_torchs_threads_as_cores_unless_the_target_sets_them(target, cores, monkeypatch):
    seen, build = [], regions.compile_to_plan
    monkeypatch.setattr(
        regions,
        "compile_to_plan",
        lambda graph, chosen: seen.append(chosen) or build(graph, chosen),
    )
    torch.compile(lambda x: x + 1, backend="npucc", options={"target": target})(torch.ones(3))
    assert [each.core.count for each in seen] == [cores or torch.get_num_threads()]
