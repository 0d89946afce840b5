"""Imports go one way between the folders, and only one of them reaches into torch."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ERRORS = "npucc.runtime.errors"
MLIR = ["torch_mlir", "llvmlite", "numpy"]
ALLOWED = {
    "dialects": [*MLIR, "npucc.dialects"],
    "passes": [*MLIR, "npucc.dialects", "npucc.passes", ERRORS],
    "runtime": ["numpy", "llvmlite", "safetensors", "ml_dtypes", "npucc.runtime"],
}
# The simulator reads IR, and device binaries come from the vendor's compiler.
ASCEND_CODE = ["ascend", "simulator"]
ASCEND_ONLY = ["npucc.dialects", "torch_mlir", "ascendnpuir"]

# What is in each folder. An entry may import those after it.
ORDERS = {
    "npucc": """
        __main__ cli tools npu backend dynamo aot compiler capture program method ops tensors
        progress torch_internals
    """,
    "passes": """
        named_pipelines pipeline ascend cpu backend runner verification upstream precision lowering
        control memory math graph schedule analysis base levels
    """,
    "runtime": """
        simulator cpu state state_layout artifact migration ascend calls arrays executors native
        signature container files measurements zeros mirrors memory interrupts overlap plan
        control manifest expressions errors
    """,
}
BACK_ENDS = ["ascend", "cpu"]
PRIVATE = re.compile(
    r"(?<!self)(?<!cls)(?<!aten)\._(?!fields\b)[a-zA-Z]|\.fx\.experimental|(?<!fx)\.node\."
)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_what_lies_below_it(folder):
    strays = []
    for path in (ROOT / folder).rglob("*.py"):
        allowed = [*ALLOWED[folder], *sys.stdlib_module_names]
        if any(path.is_relative_to(ROOT / "runtime" / each) for each in ASCEND_CODE):
            allowed += ASCEND_ONLY
        prefixes = tuple(f"{name}." for name in allowed)
        strays += [
            f"{path.relative_to(ROOT)}: {name}"
            for name in imports(path)
            if not f"{name}.".startswith(prefixes)
        ]
    assert not strays


def sources(entry):
    return [entry] if entry.suffix == ".py" else list(entry.rglob("*.py"))


def entries(folder):
    found = (each for each in (ROOT / folder).iterdir() if not each.is_symlink())
    return [each for each in found if each.stem != "__init__" and sources(each)]


def imports_of(entry, package, parts):
    """Where an entry imports any of these parts of a package."""
    prefixes = tuple(f"{package}.{part}." for part in parts)
    return [
        f"{path.relative_to(ROOT)}: {name}"
        for path in sources(entry)
        for name in imports(path)
        if f"{name}.".startswith(prefixes)
    ]


@pytest.mark.parametrize("folder", ORDERS)
def test_the_parts_of_a_folder_import_only_what_lies_below_them(folder):
    order, package = ORDERS[folder].split(), "npucc" if folder == "npucc" else f"npucc.{folder}"
    assert sorted(entry.stem for entry in entries(folder)) == sorted(order)
    for entry in entries(folder):
        assert not imports_of(entry, package, order[: order.index(entry.stem)])


def test_only_a_back_end_imports_its_own_passes():
    for entry in entries("passes"):
        assert not imports_of(entry, "npucc.passes", set(BACK_ENDS) - {entry.stem})
    for entry in entries("npucc"):
        assert not imports_of(entry, "npucc.passes", BACK_ENDS)


@pytest.mark.parametrize("door", ["dynamo", "aot"])
def test_a_front_door_leaves_the_passes_to_the_compiler(door):
    assert not imports_of(ROOT / "npucc" / door, "npucc", ["passes"])


@pytest.mark.parametrize("entry", ORDERS["npucc"].split()[:-1])
def test_torchs_private_api_stays_in_one_folder(entry):
    strays = []
    (found,) = (ROOT / "npucc").glob(entry if (ROOT / "npucc" / entry).is_dir() else f"{entry}.py")
    for path in sources(found):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        names = [name for name in imports(path) if name.startswith("torch.")]
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
        names += [ast.unparse(node) for node in attributes if node.attr not in own]
        strays += [f"{path.name}: {name}" for name in names if PRIVATE.search(name)]
    assert not strays


def test_a_torch_that_lacks_a_private_name_gives_a_clear_error(monkeypatch):
    monkeypatch.delattr("torch._C._storage_Use_Count")
    with pytest.raises(ImportError, match="relies on torch's .*_storage_Use_Count"):
        runpy.run_path(ROOT / "npucc" / "torch_internals" / "storage.py")


def test_the_runtime_and_the_command_line_import_neither_torch_nor_mlir():
    script = (
        "import sys, npucc, npucc.cli.main; npucc.load; "
        "assert not {'torch', 'torch_mlir'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
