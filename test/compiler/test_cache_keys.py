"""A hit gives what a miss would, and whatever changes the code is a miss."""

import logging
import os
import runpy
import subprocess
import sys
import time

import pytest
import torch
from agreement import TARGETS, assert_same, noise

import npucc
from npucc.compiler import cache
from npucc.compiler.cache import keys
from npucc.dialects.index import Index, Size, axis
from npucc.dialects.targets import host
from npucc.passes import backend, pipeline
from npucc.passes.cpu.backend import CpuBackend
from npucc.passes.lowering.registry import LOWERINGS, lowering

pytestmark = pytest.mark.usefixtures("reads")


def network():
    layers = torch.nn.Conv1d(8, 16, 3), torch.nn.BatchNorm1d(16), torch.nn.Softmax(-1)
    return torch.nn.Sequential(*layers).eval().requires_grad_(False)


def saved(program, path):
    program.save(path)
    return path.read_bytes()


@pytest.mark.parametrize(("target", "precision"), [*zip(TARGETS, [None] * 2), ("cpu", "int8")])
def test_a_hit_with_other_weights_gives_the_file_that_no_cache_would(
    target, precision, reads, tmp_path, monkeypatch
):
    def build(model):
        samples = [(x,)] if precision else None
        return npucc.compile(model, (x,), target=target, precision=precision, calibration=samples)

    x, first, second = noise(2, 8, 20), network(), network()
    build(first)
    assert "plan miss" in reads()
    warm = saved(build(second), tmp_path / "warm")
    assert reads() == {"plan hit", "folding hit"}
    monkeypatch.setenv("NPUCC_CACHE", "")
    assert warm == saved(build(second), tmp_path / "cold")


def test_an_edited_model_compiles_only_its_new_kernels(reads):
    x = noise(9, 33)
    npucc.compile(lambda x: x.softmax(1), (x,))
    assert reads() == {"plan miss", "kernel miss"}
    edited = npucc.compile(lambda x: x.softmax(1), (x,))  # on another line
    assert reads() == {"plan miss", "kernel hit"}
    line = sys._getframe().f_lineno - 2
    assert edited.plan.launches[0].origins[0].source == f"test_cache_keys.py:{line}"


def test_a_plan_depends_on_zero_points_that_it_compiled_in():
    class Dequantized(torch.nn.Module):
        def __init__(self, zero_points):
            super().__init__()
            self.register_buffer("levels", torch.arange(4, dtype=torch.int8))
            self.register_buffer("zero_points", torch.tensor(zero_points, dtype=torch.int32))

        def forward(self, x):
            return (self.levels - self.zero_points) * x

    for zero_points in ([0] * 4, [3] * 4, [0, 1, 2, 3]):
        model, x = Dequantized(zero_points), noise(4)
        assert_same(npucc.compile(model, (x,))(x), model(x))


def test_a_users_lowering_is_run_every_time(monkeypatch, reads):
    def run():
        torch.compiler.reset()
        return torch.compile(lambda x: -x, backend="npucc")(torch.ones(3)).tolist()

    assert run() == [-1] * 3
    monkeypatch.setitem(LOWERINGS, "aten.neg", LOWERINGS["aten.neg"])  # to be put back
    hidden = {"factor": 5}
    lowering("neg")(lambda out, x: x * hidden["factor"])
    assert run() == [5] * 3
    hidden["factor"] = 7
    assert run() == [7] * 3
    reads()
    assert run() == [7] * 3 and reads() == {"kernel hit"}


def test_a_users_back_end_is_never_cached(monkeypatch, reads):
    monkeypatch.setitem(backend._registered, "cpu", CpuBackend())
    torch.compile(torch.neg, backend="npucc")(torch.ones(3))
    assert not reads()


def test_a_dump_and_the_log_of_fusion_see_every_pass(monkeypatch, tmp_path, reads):
    def build():
        pipeline._binaries.cache_clear()
        npucc.compile(torch.neg, (torch.ones(3),))

    build()
    with monkeypatch.context() as patch:
        patch.setenv("NPUCC_DUMP", str(tmp_path / "dump"))
        build()
    assert {"torch", "fuse", "vectorize"} <= {x.stem[5:] for x in (tmp_path / "dump").iterdir()}
    reads()
    logging.getLogger("npucc.fusion").setLevel(logging.DEBUG)
    try:
        build()
    finally:
        logging.getLogger("npucc.fusion").setLevel(logging.NOTSET)
    assert reads() == {"kernel hit"}


def test_keys_tell_apart_what_prints_alike():
    targets = host(), host().set(cores=77), host().set(vector_bytes=16)
    sizes = Size(0, 8), Size(0, 9), Size(0, 8, limit=99), Size(0, 8, least=1)
    values = [*targets, *map(Index.of, sizes), axis(0, 4), axis(0, 5), 1, 1.0, True, 0.0, -0.0]
    assert len(set(map(keys.digest, values))) == len(values)
    with pytest.raises(keys.Unknowable):
        keys.digest(lambda: 0)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Stands for a file of npucc's. The function forgets what a new process would not know."""
    path, real = tmp_path / "a_pass.py", keys._sources()
    assert {"npucc/passes/pipeline.py", "npucc/runtime/plan.py"} <= dict(real).keys()
    monkeypatch.setattr(keys, "_sources", lambda: [("a_pass.py", path)])

    def forget():
        keys._installation.cache_clear()
        keys._edited_source.cache_clear()

    def write(text, before_the_import=True):
        path.write_text(text)
        monkeypatch.setattr(npucc, "IMPORTED_AT", time.time_ns() if before_the_import else 0)
        forget()

    yield write
    forget()


def test_other_source_is_a_miss_and_source_that_changed_under_the_process_is_no_key(source, reads):
    for text, expected in (("a = 1", "miss"), ("a = 2", "miss"), ("a = 1", "hit")):
        source(text)
        cache.remembered("test", host(), tuple, lambda: 1)
        assert reads() == {f"test {expected}"}
    source("a = 1", before_the_import=False)
    cache.remembered("test", host(), tuple, lambda: 1)
    assert not reads()


SCRIPT = """
import torch, npucc
x, rows = torch.ones(6, 40), {0: torch.export.Dim("rows", max=99)}
layer = torch.nn.Linear(40, 24).requires_grad_(False)
torch.testing.assert_close(npucc.compile(layer, (x,), dynamic_shapes=(rows,))(x[:5]), layer(x[:5]))
fast = torch.compile(lambda x: x.softmax(0), backend="npucc", options={"target": "ascend910b"})
torch.testing.assert_close(fast(x), x / 6)
"""


def test_another_process_hits(tmp_path, reads):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, script], env=os.environ | {"PYTHONHASHSEED": "7"}, check=True)
    runpy.run_path(str(script))
    assert {each.split()[1] for each in reads()} == {"hit"}
