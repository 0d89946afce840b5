"""Makes a function both `torch_npu.<name>` and `torch.ops.npu.<name>`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from npucc.ops.definition import define
from npucc.runtime.errors import UnsupportedError

FUNCTIONS: dict[str, Callable[..., Any]] = {}

_LIBRARY = torch.library.Library("npu", "FRAGMENT")


def npu_op(definition: Callable[..., Any], schema: str = "") -> Callable[..., Any]:
    """The function also takes the keywords of features that we lack, as long as they are off."""
    define(_LIBRARY, definition, schema)
    name, known = definition.__name__, tuple(inspect.signature(definition).parameters)

    @functools.wraps(definition)
    def call(*args: Any, **kwargs: Any) -> Any:
        refuse(name, **{key: value for key, value in kwargs.items() if key not in known})
        return definition(*args, **{key: value for key, value in kwargs.items() if key in known})

    FUNCTIONS[name] = call
    return call


def refuse(op: str, /, **features: Any) -> None:
    """Raise unless each of these arguments is None, 0 or False."""
    for name, value in features.items():
        if isinstance(value, torch.Tensor) or value:
            raise UnsupportedError(f"npucc's stand-in for {op} does not support {name}")
