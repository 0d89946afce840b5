"""Configures lit, which runs the .mlir files under test/lit through npucc-opt and FileCheck."""

import os
import sys
import tempfile
from pathlib import Path

import lit.formats

config = globals()["config"]
config.name = "npucc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = [".venv", "build"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = os.path.join(tempfile.gettempdir(), f"npucc-lit-{os.getuid()}")
config.substitutions.append((r"\bFileCheck\b", "filecheck"))
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment["NPUCC_VERIFY"] = "1"
# A handle that outlives its op is a use-after-free, which this makes visible.
config.environment["MALLOC_PERTURB_"] = "165"
