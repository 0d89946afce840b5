"""Several methods in one program, which share weights and buffers."""

import copy
import json
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.export import Dim, export

import npucc
from npucc.cli.main import main
from npucc.runtime import container
from npucc.runtime.errors import InputError, MissingMethodError, OptionError, UnsupportedError
from npucc.tools import inspection
from npucc.tools.profiling import profile

pytestmark = pytest.mark.usefixtures("without_gradients")
X = torch.linspace(-1, 1, 3 * 64).view(3, 64)


@pytest.fixture(scope="module")
def without_gradients():
    with torch.no_grad():
        yield


class Holder(torch.nn.Module):
    """`function(self, x)` is its forward, and the keywords are its buffers and modules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_module = isinstance(part, torch.nn.Module)
            (self.add_module if is_module else self.register_buffer)(name, part)

    def forward(self, x):
        return self.function(self, x)


def compiled(modules, x=X, **options):
    return npucc.compile({name: export(each, (x,)) for name, each in modules.items()}, **options)


def assert_calls_as_eager(program, modules, names, x=X):
    for name in names:
        torch.testing.assert_close(program[name](x), modules[name](x), atol=1e-4, rtol=1e-4)


def accumulator():
    """Two methods that have other names for one weight and one buffer, which only one writes."""
    torch.manual_seed(0)
    linear, total = torch.nn.Linear(64, 64), torch.ones(64)
    return {
        "add": Holder(lambda m, x: m.total.add_(m.a(x).sum(0)) * 1, a=linear, total=total),
        "read": Holder(lambda m, x: m.b(x) + m.seen.sin(), b=linear, seen=total),
    }


@pytest.fixture(scope="module")
def artifact(without_gradients):
    return compiled(accumulator()).artifact


@pytest.fixture
def program(artifact):
    return npucc.Program(artifact)


@pytest.mark.parametrize("target", ["cpu", "ascend910b"])
def test_a_buffer_that_one_method_writes_is_state_in_the_one_that_reads_it(target, tmp_path):
    modules = accumulator()
    compiled(modules, target=target).save(tmp_path / "a.npu")
    program = npucc.load(tmp_path / "a.npu")
    assert_calls_as_eager(program, modules, ["read", "add", "read", "add", "add", "read"])
    assert list(program) == ["add", "read"] and list(program["read"].buffers) == ["seen"]
    assert np.shares_memory(program.buffers["total"], program.buffers["seen"])
    assert program.artifact.weight_bytes < 1.1 * modules["add"].a.weight.nbytes


def test_two_buffers_of_one_name_stay_apart_and_equal_kernels_are_stored_once(tmp_path):
    modules = {
        name: Holder(lambda m, x: m.count.add_(x) * 1, count=torch.zeros(3, 64)) for name in "ab"
    }
    program = compiled(modules)
    assert_calls_as_eager(program, modules, "aab")
    np.testing.assert_array_equal(program.buffers["a:count"], 2 * program.buffers["b:count"])
    program.save(tmp_path / "a.npu")
    kernels = [name for name in container.read(tmp_path / "a.npu")[1] if "kernels/" in name]
    assert len(kernels) == len(program["a"].plan.kernels)


@pytest.mark.parametrize("target", ["cpu", "ascend910b"])
def test_views_of_one_storage_in_other_layouts_and_dtypes(target):
    whole = torch.arange(8.0 * 64).view(8, 64)
    modules = {
        "rows": Holder(lambda m, x: m.rows.add_(x).sum(1), rows=whole[1:7:2]),
        "turned": Holder(lambda m, x: m.turned.add_(x.T).sum(0), turned=whole[2:5].T),
        "bits": Holder(lambda m, x: m.bits >> 20, bits=whole.view(torch.int32)[3, 1:]),
        "spread": Holder(lambda m, x: m.spread + x, spread=whole[5].expand(3, 64)),
        "apart": Holder(lambda m, x: m.apart + x, apart=whole[7]),
    }
    program = compiled(modules, target=target)
    assert_calls_as_eager(program, modules, [*modules, *modules])
    assert len(program.artifact.state) == 1 and not program["apart"].buffers


def test_a_method_whose_own_tensors_overlap_is_refused_by_name():
    whole = torch.zeros(4, 64)
    both = Holder(lambda m, x: m.rows.add_(x) + m.row, rows=whole[:3], row=whole[2])
    with pytest.raises(UnsupportedError, match="in the method 'both', .* shares memory"):
        compiled({"fine": torch.nn.ReLU(), "both": both})


def test_buffers_of_every_kind_and_methods_without_arguments_or_results(tmp_path):
    class Shared(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(64, 64)
            self.register_buffer("flags", torch.tensor([True, False, True]))
            self.register_buffer("short", torch.full((3,), -0.0, dtype=torch.bfloat16))
            self.register_buffer("empty", torch.zeros(0, 2))
            self.register_buffer(
                "image", torch.rand(1, 3, 2, 2).to(memory_format=torch.channels_last)
            )

    def write(m, x):
        m.s.linear.weight.mul_(0.5)
        m.s.flags.logical_not_()
        m.s.short.neg_()
        m.s.empty.add_(1)
        m.s.image.add_(x.add_(1)[0, :2])

    def read(m, x):
        return m.s.linear(x), m.s.flags.clone(), 1 / m.s.short, m.s.image * 2, m.s.empty + 1

    class Clear(Holder):
        def forward(self):
            self.s.image.zero_()

    shared = Shared()
    modules = {"write": Holder(write, s=shared), "a/b\n": Holder(read, s=shared)}
    methods = {name: export(each, (X.clone(),)) for name, each in modules.items()}
    npucc.compile(methods | {"clear": export(Clear(None, s=shared), ())}).save(tmp_path / "a.npu")
    program = npucc.load(tmp_path / "a.npu")
    for ours in (X.clone(), X.T.contiguous().T, X.numpy().copy()):
        assert_calls_as_eager(program, modules, ["a/b\n"])
        assert program["write"](ours) is modules["write"](theirs := X.clone()) is None
        torch.testing.assert_close(torch.as_tensor(ours), theirs)
    assert_calls_as_eager(program, modules, ["a/b\n"])
    assert program["clear"]() is None and not program.buffers["s.image"].any()


def test_reset_and_copies(program, tmp_path):
    first = program["add"](X)
    program.save(tmp_path / "a.npu")
    others = [program.copy(), copy.copy(program), pickle.loads(pickle.dumps(program))]
    loaded, live = npucc.load(tmp_path / "a.npu"), program.buffers["total"]
    second = program["add"](X)
    for each in (*others, loaded):
        assert torch.equal(each["add"](X), second)
    for each in (program, *others):
        each.reset()
        assert torch.equal(each["add"](X), first)
    loaded.reset()
    assert torch.equal(loaded["add"](X), second) and np.array_equal(live, first)
    assert others[0]["add"].linked[0].executor is program["add"].linked[0].executor


def test_threads_take_turns_across_methods(program):
    x = X.numpy()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: program["add" if n % 2 else "read"](x), range(80)))
    modules = accumulator()
    for _ in range(40):
        modules["add"](X)
    np.testing.assert_allclose(program.buffers["total"], modules["add"].total, atol=1e-3)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_zeros_take_room_neither_on_disk_nor_in_memory(tmp_path):
    def write(m, at):
        m.cache.index_copy_(0, at, m.table[at] + 1)
        return m.cache[:4].sum(1)

    at, rows = torch.tensor([2]), 1 << 14
    model = Holder(write, cache=torch.zeros(rows, 1024), table=torch.zeros(rows, 1024))
    npucc.compile(model, (at,)).save(tmp_path / "a.npu")
    assert (tmp_path / "a.npu").stat().st_size < 50_000
    program, before = npucc.load(tmp_path / "a.npu"), resident_bytes()
    assert program(at).tolist() == [0, 0, 1024, 0]
    other = program.copy()
    program.buffers["cache"][:] = 1
    program.reset()
    assert program(at - 1).tolist() == [0, 1024, 0, 0]
    assert other(at - 1).tolist() == [0, 1024, 1024, 0]
    assert resident_bytes() - before < model.cache.nbytes / 4


def test_a_call_passes_all_buffers_as_one_argument():
    def bump(m, x):
        for buffer in m.buffers():
            buffer.add_(x)
        return m.b0 + m.b5

    modules = {"forward": Holder(bump, **{f"b{n}": torch.full((3, 64), 1.0 * n) for n in range(6)})}
    program = compiled(modules)
    with torch.inference_mode():
        assert_calls_as_eager(program, modules, ["forward"])
    assert_calls_as_eager(program, modules, ["forward"])
    assert len(program.method().linked[0].executor.plan.inputs) == 2


def test_a_call_takes_the_first_plan_that_holds_its_sizes():
    shapes = ({0: Dim("rows", min=1, max=9)},)
    functions = {"few": lambda m, x: x.sin(), "any": lambda m, x: x.cos()}
    both = npucc.compile(
        {name: export(Holder(f), (X,), dynamic_shapes=shapes) for name, f in functions.items()}
    )
    few = both["few"].plan
    plans = replace(few, sizes=(replace(few.sizes[0], upper=2),)), both["any"].plan
    method = replace(both.artifact.method("any"), narrower_plans=plans[:1], constants=((), ()))
    program = npucc.Program(replace(both.artifact, methods=(method,)))
    for rows, op in [(1, "sin"), (3, "cos"), (2, "sin")]:
        for result in (program(X[:rows]), program(x=X[:rows])):
            torch.testing.assert_close(result, getattr(X[:rows], op)())
        assert op in str(profile(program, (X[:rows],)))
    with pytest.raises(InputError, match="outside its range 1..9"):
        program(X.repeat(4, 1))
    assert program.plan is plans[-1]
    assert "plan     for x.shape[0] in 1..2" in inspection.as_text(program.artifact)


def test_mistakes_are_named(program):
    for action in (lambda: program(X), lambda: program.plan):
        with pytest.raises(MissingMethodError, match="choose one of 'add', 'read'"):
            action()
    with pytest.raises(KeyError, match="^the program has no method 'sub', only 'add', 'read'"):
        program["sub"]
    with pytest.raises(InputError, match="seed must be an integer"):
        program.seed(0.5)
    for methods, message in [({}, "at least one"), ({"a": abs}, "'a' is a"), ({1: 2}, "not 1")]:
        with pytest.raises(OptionError, match=message):
            npucc.compile(methods)


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    modules = accumulator()
    modules["read"] = Holder(lambda m, x: x + m.total, total=modules["add"].total)
    for name, module in modules.items():
        torch.export.save(export(module, (X,)), f"{name}.pt2")
    np.save("x.npy", X)
    assert main(["compile", "add.pt2", "read.pt2", "-o", "a.npu"]) == 0
    for command in ["run a.npu x.npy -o y.npy", "check a.npu read.pt2", "profile a.npu"]:
        assert main(command.split()) == 2 and "--method" in capsys.readouterr().err
        assert main([*command.split(), "--method", "read"]) == 0
    np.testing.assert_allclose(np.load("y.npy"), X + 1)
    assert main(["inspect", "a.npu"]) == 0 and "method   read" in capsys.readouterr().out
    assert main(["inspect", "a.npu", "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["methods"]) == ["add", "read"]
    assert_calls_as_eager(npucc.load("a.npu"), modules, ["add", "read"])

    torch.export.save(export(modules["read"], (X,)), "later.pt2")
    assert main(["compile", "add.pt2", "later.pt2", "-o", "b.npu"]) == 2
    assert "total has different values" in capsys.readouterr().err


def test_a_sequence_of_calls_is_checked_and_changes_nothing(program):
    modules = accumulator()
    calls = [("add", (X,)), ("read", (), {"x": X.numpy()})]
    exported = {name: export(each, (X,)) for name, each in modules.items()}
    for models in (modules, exported):
        assert npucc.check(program, models, calls=calls).passed
    assert (program.buffers["total"] == 1).all() and (modules["add"].total == 1).all()
    modules["read"].seen = torch.ones(64)  # which only a second call can show
    assert npucc.check(program["read"], modules["read"], (X,)).passed
    report = npucc.check(program, modules, calls=calls)
    failed = [each.name for each in report.outputs if not each.passed]
    assert failed == ["call 2, read: seen before the call"]
    with pytest.raises(InputError, match=r"each call must be \(method, args\)"):
        npucc.check(program, modules, calls=[X])


@pytest.mark.parametrize(
    ("write", "target"),
    [
        (lambda cache, at: cache.index_copy_(1, at, X[:, :1]), "cpu"),
        (lambda cache, at: cache[1:].index_copy_(1, at, X[1:, :1]), "ascend910b"),
        (lambda cache, at: cache.__setitem__((slice(None), at), X[:, :1]), "cpu"),
        (lambda cache, at: cache.scatter_add_(-1, at[None], X), "cpu"),
    ],
)
def test_a_write_past_the_end_names_the_buffer_and_changes_nothing(write, target):
    def step(m, at):
        m.count.add_(1)
        write(m.cache, at)
        return m.cache.sum() + m.table[at]

    model = Holder(step, cache=torch.ones(3, 8), count=torch.tensor(0), table=torch.ones(9))
    program = npucc.compile(model, (torch.tensor([7]),), target=target)
    with pytest.raises(IndexError, match="size 8, in a write to cache. The call has changed noth"):
        program(torch.tensor([8]))
    assert program.buffers["count"] == 0 and (program.buffers["cache"] == 1).all()


def test_one_buffer_with_several_names_in_one_method(tmp_path):
    """One of them is in an object that is no module, as in a static cache of transformers."""
    total = torch.ones(3, 64)
    model = Holder(lambda m, x: m.plain.total.add_(x) + m.first * m.second)
    model.plain = SimpleNamespace(total=total)
    for name in ("first", "second"):
        model.register_buffer(name, total, persistent=False)
    torch.export.save(export(model, (X,)), path := tmp_path / "a.pt2")
    options = ["--method", "a", "--method", "b", "-o", tmp_path / "a.npu"]
    assert main(list(map(str, ["compile", path, path, *options]))) == 0
    programs = npucc.compile(model, (X,)), npucc.load(tmp_path / "a.npu")
    for name in "ab":
        expected = model(X)
        for method in (programs[0], programs[1][name]):
            torch.testing.assert_close(method(X), expected)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_program_that_was_never_seeded_draws_afresh_wherever_it_goes(tmp_path):
    program, x = npucc.compile(lambda x: torch.rand_like(x), (X,)), X.numpy()
    program.save(tmp_path / "before.npu")
    program(x)
    program.save(tmp_path / "after.npu")
    assert (tmp_path / "before.npu").read_bytes() == (tmp_path / "after.npu").read_bytes()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.save(tmp_path / "child.npy", program(x))
    )
    child.start()
    child.join()
    others = [program.copy(), *(npucc.load(tmp_path / "after.npu") for _ in range(2))]
    draws = [np.load(tmp_path / "child.npy"), *(each(x) for each in (program, *others))]
    assert len({each.tobytes() for each in draws}) == 5 and not program.buffers
