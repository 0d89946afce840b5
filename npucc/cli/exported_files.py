"""Reads .pt2 files as the methods of one program."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

import npucc
from npucc.aot.aliases import identity
from npucc.cli.array_files import read_samples
from npucc.program import Program
from npucc.runtime.artifact import DEFAULT_METHOD
from npucc.runtime.errors import InputError, OptionError
from npucc.tensors import Tensors


def by_method(paths: Sequence[Path], names: Sequence[str] | None) -> dict[str, Path]:
    if names is None:
        names = [path.stem for path in paths] if len(paths) > 1 else [DEFAULT_METHOD]
    if len(names) != len(paths) or len(set(names)) != len(names):
        raise OptionError(
            f"{len(paths)} models need as many different names, not {list(names)}: "
            "give --method once for each"
        )
    return dict(zip(names, paths))


def read(path: Path) -> ExportedProgram:
    logging.getLogger("torch.export").setLevel(logging.CRITICAL)  # it logs a traceback on failure
    with path.open("rb") as file:
        try:
            return torch.export.load(file)
        except Exception as error:
            raise InputError(f"cannot read {path} as a torch.export program: {error}") from error


def compiled(
    paths: Mapping[str, Path], samples: Mapping[str, Sequence[Path]], **options: Any
) -> Program:
    """`samples` has each method's files for calibration, if there is to be any."""
    methods = {method: read(path) for method, path in paths.items()}
    differing = _share_by_name(methods) if len(methods) > 1 else {}
    calibration = {
        name: read_samples(files, methods[name].graph_signature.user_inputs)
        for name, files in samples.items()
        if files
    }
    program = npucc.compile(methods, calibration=calibration if samples else None, **options)
    for name, pair in differing.items():
        if any(name in program[method].signature.state for method in pair):
            first, second = (paths[method] for method in pair)
            raise InputError(
                f"the buffer {name} has different values in {first} and {second}. "
                "If it is one buffer, export both before calling either; if not, rename one"
            )
    return program


def _share_by_name(methods: Mapping[str, ExportedProgram]) -> dict[str, tuple[str, str]]:
    """Files do not say which tensors were one, so those of one name, dtype and shape become one.

    Returns the names of those that stay apart since their values differ, each with two methods.
    """
    firsts: dict[tuple[object, ...], tuple[str, torch.Tensor]] = {}
    differing = {}
    for method, exported in methods.items():
        shared = {}
        for name, tensor in (exported.state_dict | exported.constants).items():
            if not isinstance(tensor, torch.Tensor):
                continue
            owner, first = firsts.setdefault((name, tensor.dtype, tensor.shape), (method, tensor))
            if owner != method and np.array_equal(_bits(first), _bits(tensor)):
                shared[identity(tensor)] = first
            elif owner != method:
                differing[name] = owner, method
        for table in (exported.state_dict, exported.constants):  # under each of its names
            table.update({name: shared.get(identity(x), x) for name, x in table.items()})
    return differing


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return Tensors().as_numpy(tensor.detach()).view(f"u{tensor.itemsize}")
