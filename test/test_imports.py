"""Imports go one way between the four folders."""

import ast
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
ASCEND_ONLY = ["npucc.dialects", "torch_mlir", "ascendnpuir"]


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
        if any(path.is_relative_to(ROOT / "runtime" / each) for each in ("ascend", "simulator")):
            allowed += ASCEND_ONLY
        prefixes = tuple(f"{name}." for name in allowed)
        strays += [
            f"{path.relative_to(ROOT)}: {name}"
            for name in imports(path)
            if not f"{name}.".startswith(prefixes)
        ]
    assert not strays


def test_the_runtime_and_the_command_line_import_neither_torch_nor_mlir():
    script = (
        "import sys, npucc, npucc.cli.main; npucc.load; "
        "assert not {'torch', 'torch_mlir'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
