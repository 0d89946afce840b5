"""Errors that name the cause, for what `npucc.compile` is given and for what export raises."""

import contextlib
import inspect
import os
import traceback
from collections.abc import Iterator, Mapping, Sized
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

import npucc
from npucc.runtime.errors import CompileError, InputError, NpuccError, OptionError, UnsupportedError
from npucc.torch_internals.symbols import GuardOnDataDependentSymNode

_FOLDERS = map(os.path.dirname, (torch.__file__, npucc.__file__))
_NOT_THE_MODELS = ("<", contextlib.__file__, *(folder + os.sep for folder in _FOLDERS))
_WRAPPED = "expected compiled_fn to be GraphModule"  # as torch does to such a graph
_WRITTEN_CONSTANT = "is mutated in the forward method"
SHARED_AND_WRITTEN = (
    "the model writes a buffer that shares memory with another of its tensors. "
    "Register only the whole, and take views of it in forward()"
)


def check_call(model: Any, args: tuple[Any, ...], kwargs: Any, dynamic_shapes: Any) -> None:
    if kwargs is not None and not (
        isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)
    ):
        hint = f"; did you mean target={kwargs!r}?" if isinstance(kwargs, str) else ""
        raise OptionError(
            f"kwargs must map the names of the model's keyword arguments to examples, but is a "
            f"{type(kwargs).__name__}{hint}"
        )
    if is_methods(model):
        _check_methods(model)
    if is_methods(model) or isinstance(model, ExportedProgram):
        if args or kwargs or dynamic_shapes is not None:
            raise OptionError("an exported program already has its arguments and dynamic shapes")
        return
    if isinstance(model, type) or not callable(model):
        given = f"the class {model.__name__}" if callable(model) else f"a {type(model).__name__}"
        raise OptionError(
            f"the model must be a module, a function or an exported program, not {given}"
        )
    if not isinstance(
        dynamic_shapes, Mapping | tuple | list | ShapesCollection | AdditionalInputs | None
    ):
        raise OptionError(
            "dynamic_shapes needs an entry for each argument, as in ({0: Dim('batch')},), "
            f"but is {dynamic_shapes!r}"
        )
    try:
        signature = inspect.signature(getattr(model, "forward", model))
    except ValueError:  # built-in functions have none
        named = dict(enumerate(args))
    else:
        try:
            named = signature.bind(*args, **kwargs or {}).arguments  # type: ignore[assignment]
        except TypeError as error:
            raise OptionError(f"the example arguments do not fit the model: {error}") from None
    if isinstance(dynamic_shapes, tuple | list):
        dynamic_shapes = dict(zip(named, dynamic_shapes))
    _check_axes(dynamic_shapes, named, "")


def is_methods(model: Any) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(model, Mapping) and not callable(model)


def _check_methods(methods: Mapping[Any, Any]) -> None:
    if not methods:
        raise OptionError("a program needs at least one method")
    for name, model in methods.items():
        if not isinstance(name, str) or not name:
            raise OptionError(f"a method's name must be a string that is not empty, not {name!r}")
        if not isinstance(model, ExportedProgram):
            raise OptionError(
                "a dict of methods must hold exported programs, from torch.export.export(module, "
                f"args), but {name!r} is a {type(model).__name__}"
            )


@contextlib.contextmanager
def naming(method: str, methods: Sized) -> Iterator[None]:
    """Have an error say which method it is about, if there are several."""
    try:
        yield
    except (CompileError, InputError) as error:
        if len(methods) > 1:
            error.args = (f"in the method {method!r}, {error}",)
        raise


def _check_axes(shapes: Any, example: Any, path: str) -> None:
    """torch names the other mistakes in `dynamic_shapes` itself."""
    if isinstance(example, torch.Tensor | np.ndarray):
        for axis in shapes if isinstance(shapes, Mapping) else ():
            if not (isinstance(axis, int) and -example.ndim <= axis < example.ndim):
                raise OptionError(
                    f"dynamic_shapes names the axis {axis!r} of {path[1:]}, "
                    f"which has {example.ndim} dimensions"
                )
    elif isinstance(example, Mapping) and isinstance(shapes, Mapping):
        for key in (key for key in example if key in shapes):
            _check_axes(shapes[key], example[key], f"{path}.{key}")
    elif isinstance(example, tuple | list) and isinstance(shapes, tuple | list):
        _check_axes(dict(enumerate(shapes)), dict(enumerate(example)), path)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn a failure of `torch.export` into an error that says what to try."""
    try:
        yield
    except NpuccError:
        raise
    except GuardOnDataDependentSymNode as error:
        raise UnsupportedError(
            f"the model branches on its data, or takes a size from it{_place(error)}. Ahead of "
            "time that cannot be followed: use torch.where, torch.cond or torch.while_loop, "
            "or else torch.compile(backend='npucc')"
        ) from error
    except Exception as error:
        message = str(error).partition("\n\nThe error above occurred")[0].strip()
        if _WRAPPED in message:
            raise UnsupportedError(SHARED_AND_WRITTEN) from error
        if _WRITTEN_CONSTANT in message:
            advice = (
                "It writes a tensor that is not a buffer: pass that to register_buffer, as "
                "TorchExportableModuleWithStaticCache does for a cache of transformers. "
                "If it is one already, export with strict=True"
            )
        elif any(word in repr(error) for word in ("Constraint", "dynamic_shapes")):
            advice = "Change dynamic_shapes, and give each dynamic size an example of 2 or more"
        else:
            advice = (
                "If it runs in eager on these arguments, try compiling "
                "torch.export.export(model, args, strict=True), or torch.compile(backend='npucc')"
            )
        raise CompileError(
            f"torch.export cannot trace the model{_place(error)}. {advice}.\n"
            f"{type(error).__name__}: {message}"
        ) from error


def _place(error: Exception) -> str:
    """The innermost line of the model's own that the error came through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not each.filename.startswith(_NOT_THE_MODELS)]
    return f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
