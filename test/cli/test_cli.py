"""The `npucc` command."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

import npucc
from npucc.cli.main import main

X, Y = np.random.default_rng(0).standard_normal((2, 16, 24), np.float32)


class Model(torch.nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.norm = torch.nn.LayerNorm(24, eps)

    def forward(self, x, y, *, scale):
        normalized = self.norm(x - y * scale)
        return {"normalized": normalized, "peak": normalized.amax(0)}


def export(model, path):
    args = torch.from_numpy(X), torch.from_numpy(Y)
    torch.export.save(torch.export.export(model, args, {"scale": 2}), path)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    export(Model(), model := folder / "my model.pt2")
    for target in ("cpu", "ascend910b"):
        assert (
            main(["compile", str(model), "-o", f"{folder}/{target}.npu", "--target", target]) == 0
        )
    return folder


@pytest.fixture(autouse=True)
def in_a_folder_of_files(compiled, tmp_path, monkeypatch):
    shutil.copytree(compiled, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    np.savez("named.npz", y=np.asfortranarray(Y), x=X, labels=np.ones(3))
    np.savez_compressed("ordered.npz", X, Y)
    np.savez("half named.npz", y=Y, other=X)
    np.savez("renamed.npz", second=Y, first=X)
    np.savez("counted down.npz", input2=Y, input1=X)
    np.savez("sized.npz", image224=Y, image96=X)
    np.savez("scales.npz", x=X, y=Y, scale=[2, 2])
    np.savez("doubles.npz", X, Y.astype(np.float64))
    np.savez("objects.npz", x=X, y=np.array([{}]))
    for name, array in {"x": X, "y": Y, "first": X, "second": Y, "my_Y": Y}.items():
        np.save(name, array)
    safetensors.numpy.save_file({"y": Y, "x": X}, "named.safetensors")
    safetensors.numpy.save_file({"input10": Y, "input9": X}, "numbered.safetensors")
    safetensors.numpy.save_file({"query": X, "key": Y}, "unordered.safetensors")
    (tmp_path / "cut.npu").write_bytes((tmp_path / "cpu.npu").read_bytes()[:-100])


@pytest.mark.parametrize(
    "inputs",
    [
        ["named.npz"],
        ["ordered.npz"],
        ["counted down.npz"],
        ["y.npy", "x.npy"],
        ["first.npy", "second.npy"],
        ["named.safetensors"],
        ["numbered.safetensors"],
    ],
    ids=" ".join,
)
def test_run(inputs):
    expected = Model().requires_grad_(False)(torch.from_numpy(X), torch.from_numpy(Y), scale=2)
    for output, read in {
        "out.npz": np.load,
        "out.safetensors": safetensors.numpy.load_file,
    }.items():
        assert main(["run", "cpu.npu", *inputs, "-o", output]) == 0
        got = {name: torch.from_numpy(array) for name, array in read(output).items()}
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.npu"], "missing.npu: No such file"),
        (["run", "cut.npu", "named.npz"], "truncated"),
        (["run", "my model.pt2"], "not an npucc artifact"),
        (["run", "cpu.npu", "x.npy"], "takes the inputs ['x', 'y']"),
        (["run", "cpu.npu", "half named.npz"], "takes the inputs"),
        (["run", "cpu.npu", "unordered.safetensors"], "keeps no order"),
        (["run", "cpu.npu", "renamed.npz"], "hold ['second', 'first']; renamed.npz keeps no order"),
        (["run", "cpu.npu", "sized.npz"], "keeps no order"),
        (["run", "cpu.npu", "my_Y.npy", "first.npy"], "my_Y would be x"),
        (["run", "cpu.npu", "scales.npz"], "scale was compiled in as 2"),
        (["run", "."], ".: Is a directory"),
        (["check", "cpu.npu", "my model.pt2", "--tolerance", "nan"], "tolerance must be"),
        (["run", "cpu.npu", "doubles.npz"], "y has dtype float64"),
        (["run", "cpu.npu", "objects.npz"], "cannot read objects.npz"),
        (["run", "cpu.npu", "named.npz", "-o", "out.npy"], "holds one array"),
        (["run", "cpu.npu", "named.npz", "-o", "named.npz"], "would be overwritten"),
        (["run", "cpu.npu", "named.npz", "-o", "nowhere/out.npz"], "nowhere/out.npz: No such"),
        (["compile", "named.npz"], "cannot read named.npz"),
        (["compile", "my model.pt2", "--target", "gpu"], "unknown target 'gpu'"),
        (["inspect", "cpu.npu", "--hivm", "kernels"], "no HIVM"),
    ],
)
def test_an_error_is_one_line(arguments, message, capfd):
    assert main(arguments) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("npucc: error: ") and message in line


def test_check_exits_with_0_only_for_a_match(capsys):
    assert main(["check", "cpu.npu", "my model.pt2"]) == 0
    assert main(["check", "ascend910b.npu", "my model.pt2", "named.npz"]) == 0
    export(Model(eps=1.0), "other.pt2")
    assert main(["check", "cpu.npu", "other.pt2"]) == 1
    assert "first out of tolerance" in capsys.readouterr().out


@pytest.mark.parametrize("artifact", ["cpu.npu", "ascend910b.npu"])
def test_inspect_and_profile(artifact, capsys, tmp_path):
    def output(*arguments):
        assert main(arguments) == 0
        return capsys.readouterr().out

    text = output("inspect", artifact)
    assert "native_layer_norm" in text and "test_cli.py:" in text and "x: float32[16, 24]" in text
    names = [each["name"] for each in json.loads(output("inspect", artifact, "--json"))["kernels"]]
    assert names[0] in output("profile", artifact, "named.npz")

    kernels = json.loads(output("profile", artifact, "--json", "--trace", "trace.json"))["kernels"]
    assert [kernel["name"] for kernel in kernels] == names
    assert all(kernel["microseconds"] > 0 and kernel["ops"] for kernel in kernels)
    assert sum(kernel["bytes_read"] for kernel in kernels) >= X.nbytes + Y.nbytes
    assert sum(kernel["bytes_written"] for kernel in kernels) >= X.nbytes
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["tid"] for event in events if event["ph"] == "X"}) > 1


def test_profile_counts_only_the_rows_that_are_looked_up(capsys):
    npucc.compile(torch.nn.Embedding(1000, 16), (torch.tensor([4, 2]),)).save("table.npu")
    assert main(["profile", "table.npu", "--json"]) == 0
    (kernel,) = json.loads(capsys.readouterr().out)["kernels"]
    assert (kernel["bytes_read"], kernel["bytes_written"]) == (2 * 8 + 2 * 64, 2 * 64)


def test_inspect_writes_hivm(tmp_path):
    assert main(["inspect", "ascend910b.npu", "--hivm", "the kernels"]) == 0
    files = list((tmp_path / "the kernels").glob("*.mlir"))
    assert files and all("hivm.hir" in file.read_text() for file in files)


def test_arrays_that_cannot_be_swapped_need_no_names():
    npucc.compile(lambda a, b: a - b, (torch.ones(16, 24), torch.ones(24))).save("rows.npu")
    np.savez("other.npz", row=Y[0], table=X)
    assert main(["run", "rows.npu", "other.npz", "-o", "out.npy"]) == 0
    np.testing.assert_array_equal(np.load("out.npy"), X - Y[0])
