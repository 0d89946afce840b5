"""`npucc-opt`'s pipelines are a compile's, and what is said of every pass holds for each."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from torch import nn

import npucc
from npucc.cli.opt import all_passes, configure, main
from npucc.dialects.dtypes import DType
from npucc.dialects.graph import Graph
from npucc.dialects.index import axes_of
from npucc.dialects.scalar import read
from npucc.dialects.stage import Kind, Stage
from npucc.dialects.tensor import Tensor
from npucc.passes import pipeline
from npucc.passes.base import GraphPass
from npucc.passes.lowering.array import as_shape
from npucc.passes.runner import run_passes
from npucc.passes.upstream import Canonicalize, Cse

LIT = "\n".join(path.read_text() for path in (Path(__file__).parent.parent / "lit").rglob("*.mlir"))
OWN_PASSES = {n: kind for n, kind in all_passes().items() if kind.__module__.startswith("npucc.")}


def test_every_pass_has_a_lit_test():
    flags = set(re.findall(r"--([\w-]+)", "".join(re.findall(r"// RUN:.*\n", LIT))))
    assert OWN_PASSES.keys() - flags == set()


def test_every_pass_but_mlirs_own_states_its_level():
    assert {name for name, kind in OWN_PASSES.items() if not kind.takes} == {"canonicalize", "cse"}


def lines(text):
    """Those of each function, in a form that does not depend on its name or its module."""
    kept = (line for line in text.splitlines() if line.startswith(" "))
    return [re.sub(r'(llvm.func @|func.func @|sym_name = ")\w+', "", line) for line in kept]


@pytest.mark.parametrize("target, last", [("cpu", "vectorize"), ("ascend910b", "reuse-buffers")])
def test_a_named_pipeline_ends_in_the_ir_of_a_compile(target, last, tmp_path, monkeypatch, capsys):
    class Block(nn.Module):
        def forward(self, x, w):
            return nn.functional.gelu(nn.functional.layer_norm(x, (96,)) @ w)

    def compiled(name):
        return [path.read_text() for path in sorted(tmp_path.glob(f"*-{name}.mlir"))]

    def by_name(name):
        assert main([str(source), f"--compile-to-{name}=target={target}"]) == 0
        return lines(capsys.readouterr().out)

    examples, rows = (torch.randn(40, 96), torch.randn(96, 50)), torch.export.Dim("rows")
    exported = torch.export.export(Block(), examples, dynamic_shapes=({0: rows}, None))
    pipeline._binaries.cache_clear()
    with monkeypatch.context() as patch:
        patch.setenv("NPUCC_DUMP", str(tmp_path))
        npucc.compile(exported, target=target)
    (source,) = tmp_path.glob("*-torch.mlir")
    assert by_name("kernels") == lines(*compiled("fuse"))
    assert by_name("tiles") == lines("\n".join(compiled("expand-math")))
    assert by_name("target") == lines("\n".join(compiled(last)))


def test_mlirs_own_passes_change_no_result_and_lose_no_check(monkeypatch):
    def function(x, rows):
        positive = torch.where(x > 0, x.sin(), -x)[rows]
        return positive, x.exp() + x.exp(), ~(rows > 2), torch.nn.functional.pad(x, (1, 2)).amax(0)

    tile_passes = pipeline.tile_passes
    monkeypatch.setattr(
        pipeline, "tile_passes", lambda *a: [*tile_passes(*a), Canonicalize(), Cse()]
    )
    pipeline._binaries.cache_clear()
    x, rows = (
        torch.randn(5, 19, generator=torch.Generator().manual_seed(0)),
        torch.tensor([4, -1, 0]),
    )
    program = npucc.compile(function, (x, rows))
    pipeline._binaries.cache_clear()
    torch.testing.assert_close(program(x, rows), function(x, rows))
    with pytest.raises(IndexError):
        program(x, rows + 1)


@pytest.mark.parametrize(
    "change, fault",
    [
        (lambda stage: replace(stage, reduced=as_shape([2])), "cannot have reduced axes"),
        (lambda stage: replace(stage, result=replace(stage.result)), "used before it is defined"),
    ],
)
def test_a_pass_that_breaks_the_ir_is_caught_at_once(change, fault, monkeypatch, tmp_path):
    class Break(GraphPass):
        def transform(self, graph):
            return replace(graph, stages=tuple(map(change, graph.stages)))

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    x, y = (Tensor(as_shape([4]), DType.F32) for _ in range(2))
    graph = Graph((x,), (Stage(Kind.MAP, y, (read(x, axes_of(x.shape)),)),), (y,))
    with pytest.raises(AssertionError, match=fault) as caught:
        run_passes(graph, [Break()])
    assert "--break" in caught.value.__notes__[0]


def test_the_output_is_replaced_only_on_success_and_may_be_the_input(tmp_path):
    (path := tmp_path / "f.mlir").write_text("func.func @kept() { return }")
    assert main([str(path), "--cse", "-o", str(path)]) == 0
    assert "@kept" in (text := path.read_text())
    (bad := tmp_path / "bad.mlir").write_text("module {}\n// -----\nnonsense")
    assert main([str(bad), "--split-input-file", "-o", str(path)]) == 1
    assert path.read_text() == text


@pytest.mark.parametrize("text", ["True", "1", "", "None"])
def test_a_boolean_option_is_true_or_false(text):
    @dataclass
    class Switched:
        on: bool = True
        name = staticmethod(lambda: "switched")

    assert configure(Switched, "on=false") == Switched(False)
    with pytest.raises(ValueError, match="option on: expected true or false"):
        configure(Switched, f"on={text}")
