"""Reads .pt2 files as the methods of one program."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.export import ExportedProgram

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


def read_methods(paths: Mapping[str, Path]) -> dict[str, ExportedProgram]:
    """Files do not say which tensors were one, so those of one name, dtype and shape become one.

    Parameters that differ stay apart. Buffers that differ were exported before and after a call.
    """
    methods = {method: read(path) for method, path in paths.items()}
    firsts: dict[tuple[object, ...], tuple[Path, torch.Tensor]] = {}
    for method, exported in methods.items():
        for table in (exported.state_dict, exported.constants):
            for name, tensor in table.items():
                if not isinstance(tensor, torch.Tensor) or len(methods) == 1:
                    continue
                key = name, tensor.dtype, tensor.shape
                path, first = firsts.setdefault(key, (paths[method], tensor))
                if first is tensor or np.array_equal(_bits(first), _bits(tensor)):
                    table[name] = first
                elif name in exported.graph_signature.buffers:
                    raise InputError(
                        f"the buffer {name} has different values in {path} and {paths[method]}. "
                        "If it is one buffer, export both before calling either; if not, rename one"
                    )
    return methods


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return Tensors().as_numpy(tensor.detach()).view(f"u{tensor.itemsize}")
