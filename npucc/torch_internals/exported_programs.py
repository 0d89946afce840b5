"""The parts of `torch.export` and its programs that have no public name."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Graph, GraphModule

from npucc.torch_internals import relying_on

with relying_on("export's tracer"):
    from torch._dynamo.convert_frame import compile_lock
    from torch.fx.proxy import _register_stack_trace_anchor

tracing_lock = compile_lock
"""Tracing changes globals of torch, so one thread traces at a time. Dynamo holds this lock too."""


def keep_source_lines(function: Callable[..., Any]) -> None:
    """Export records only the frames from a method called `forward` on, unless told of others."""
    _register_stack_trace_anchor(function)


def guards_of(program: ExportedProgram) -> list[str]:
    """Python source about the arguments, such as `L['x'].size()[0] % 2 == 0`. A file keeps them."""
    return program._guards_code


def with_guards(program: ExportedProgram, guards: Sequence[str]) -> ExportedProgram:
    program = copy.copy(program)
    program._guards_code = list(guards)
    return program


def with_graph(
    program: ExportedProgram, graph: Graph, bodies: GraphModule | None = None
) -> ExportedProgram:
    """`bodies` has the graph's attributes, if they are not the program's."""
    original, program = bodies or program.graph_module, copy.copy(program)
    program._graph_module = GraphModule(original, graph)
    program._graph_module.meta = original.meta
    return program


def with_signature(
    program: ExportedProgram, signature: ExportGraphSignature, state: dict[str, Any]
) -> ExportedProgram:
    program = copy.copy(program)
    program._graph_signature, program._state_dict = signature, state
    return program


def with_tensors(program: ExportedProgram, tensors: Mapping[str, Any]) -> ExportedProgram:
    """With other values for these of its parameters, buffers and constants."""
    program = copy.copy(program)
    program._state_dict, program._constants = (
        {name: tensors.get(name, value) for name, value in table.items()}
        for table in (program.state_dict, program.constants)
    )
    return program
