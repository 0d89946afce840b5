"""The ways to run one kernel that are raced against each other."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

import npucc
from benchmarks.timing import Call

Function = Callable[..., Any]
Inputs = tuple[torch.Tensor, ...]


class _Module(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.function(*tensors)


def eager(function: Function, inputs: Inputs) -> Call:
    return lambda: function(*inputs)


def inductor(function: Function, inputs: Inputs) -> Call:
    return eager(torch.compile(function, fullgraph=True, dynamic=False), inputs)


def torch_compile(function: Function, inputs: Inputs, dynamic: bool = False) -> Call:
    settings = {"fullgraph": True, "dynamic": dynamic, "options": {"fallback": False}}
    return eager(torch.compile(function, backend="npucc", **settings), inputs)


def dynamic(function: Function, inputs: Inputs) -> Call:
    # A module has a frame of its own, so Dynamo cannot reuse the static kernels.
    return torch_compile(_Module(function), inputs, dynamic=True)


def program(function: Function, inputs: Inputs) -> Call:
    return eager(npucc.compile(function, inputs), inputs)


def onnx_runtime(function: Function, inputs: Inputs) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin on after a call would take cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    module = function if isinstance(function, torch.nn.Module) else _Module(function).eval()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = Path(folder, "model.onnx")
        torch.onnx.export(module, inputs, path, dynamo=True, verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: x.contiguous().numpy() for each, x in zip(session.get_inputs(), inputs)}
    return lambda: session.run(None, feed)


def floor(function: Function, inputs: Inputs) -> Call:
    """Streams as many bytes in and out as the kernel must, with torch's copy, sum and fill."""
    read, written = (
        sum(x.nbytes for x in tree_leaves(t)) // 4 for t in (inputs, function(*inputs))
    )
    source, destination, both = torch.ones(read), torch.ones(written), min(read, written)
    copy = destination[:both], source[:both]
    rest = source[both:].sum if read > written else destination[both:].zero_
    return lambda: (torch.neg(copy[1], out=copy[0]), rest())
