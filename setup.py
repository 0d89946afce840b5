"""Installs dialects/, passes/ and runtime/ as subpackages of npucc."""

import re
from pathlib import Path

from setuptools import find_namespace_packages, setup

SUBPACKAGES = ["dialects", "passes", "runtime"]

# Enough to load and run a cpu artifact; docs/ahead-of-time.md shows how to install only these.
RUNTIME = ["numpy>=1.26", "llvmlite>=0.50", "safetensors>=0.4", "ml_dtypes>=0.5"]
COMPILER = ["torch>=2.13,<2.15", "torch-mlir==20261001"]
EXTRAS = {
    "ascend": ["ascendnpu-ir==1.2.0"],
    "bench": [
        "matplotlib",
        "onnx",
        "onnxruntime",
        "onnxscript",
        "openvino",
        "pillow",
        "scikit-learn",
        "transformers",
    ],
    "examples": ["transformers"],
    "test": [
        "accelerate",
        "ascendnpu-ir==1.2.0",
        "filecheck",
        "lit",
        "mypy",
        "pytest",
        "pytest-xdist",
        "ruff",
        "torchao",
        "transformers",
    ],
}


def packages_in(folder: str, name: str) -> list[str]:
    found = find_namespace_packages(folder, exclude=["*__pycache__*"])
    return [name, *(f"{name}.{package}" for package in found)]


packages = set(packages_in("npucc", "npucc"))
for folder in SUBPACKAGES:
    packages.update(packages_in(folder, f"npucc.{folder}"))

setup(
    name="npucc",
    version=re.findall(r'__version__ = "(.+)"', Path("npucc/__init__.py").read_text("utf-8"))[0],
    description="An MLIR compiler from PyTorch to NPU and CPU kernels",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=sorted(packages),
    package_dir={"npucc": "npucc", **{f"npucc.{folder}": folder for folder in SUBPACKAGES}},
    package_data={"npucc": ["py.typed"]},
    install_requires=RUNTIME + COMPILER,
    extras_require=EXTRAS,
    entry_points={
        "console_scripts": ["npucc = npucc.cli.main:main", "npucc-opt = npucc.cli.opt:main"],
        "torch_dynamo_backends": ["npucc = npucc.backend:backend"],
    },
)
