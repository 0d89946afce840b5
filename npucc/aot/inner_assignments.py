"""Keeps `self.h = new` in a submodule, which torch.export would drop: it watches only the root."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from npucc.runtime.errors import UnsupportedError

_IS_ASSIGNMENT = "npucc.is_assignment"
"""In the meta of the `copy_` that stands for one."""


def with_inner_assignments(
    root: torch.nn.Module, export: Callable[[], ExportedProgram]
) -> ExportedProgram:
    """Export `root`, with a write at the end of its call for each such assignment."""
    before: dict[str, torch.Tensor] = {}
    written, reshaped = set[str](), set[str]()

    def remember(*_: Any) -> None:
        before.update(_inner_buffers(root))

    def write(*_: Any) -> None:
        after = _inner_buffers(root)
        assigned = {name: after.get(name) for name in before if after.get(name) is not before[name]}
        copies = {
            n: x.clone() for n, x in assigned.items() if x is not None and _like(x, before[n])
        }
        for name, value in copies.items():
            before[name].copy_(value)
        written.update(copies)
        reshaped.update(assigned.keys() - copies.keys())

    with ExitStack() as hooks:
        if _inner_buffers(root):
            hooks.enter_context(root.register_forward_pre_hook(remember, prepend=True))
            hooks.enter_context(root.register_forward_hook(write))
        exported = export()
    names = exported.graph_signature.inputs_to_buffers
    for node in exported.graph.find_nodes(op="placeholder"):
        if names.get(node.name) in reshaped and node.users:
            raise UnsupportedError(
                f"the model assigns a tensor of another shape or dtype to its buffer "
                f"{names[node.name]}. Give the buffer its full size, and write into that"
            )
    own = [node for node in _copies(exported) if not _is_appended(node)]
    for node in own[len(own) - len(written) :]:
        node.meta[_IS_ASSIGNMENT] = True
    return exported


def assignments_of(exported: ExportedProgram) -> list[Node]:
    """The `copy_` that stands for each, in the root or in a submodule."""
    return [x for x in _copies(exported) if _is_appended(x) or _IS_ASSIGNMENT in x.meta]


def _copies(exported: ExportedProgram) -> list[Node]:
    return exported.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)


def _is_appended(copy: Node) -> bool:
    """Export names the copies that it appends by their overload."""
    return copy.name.startswith("copy__default")


def _inner_buffers(root: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}": buffer
        for path, module in root.named_modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if path
    }


def _like(new: torch.Tensor, old: torch.Tensor) -> bool:
    return new.dtype == old.dtype and list(map(str, new.shape)) == list(map(str, old.shape))
