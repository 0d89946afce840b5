"""torch.profiler, as Inductor's wrappers use it."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from torch.autograd import profiler

from npucc.torch_internals import relying_on

with relying_on("profiler"):
    from torch._C._profiler import _RecordFunctionFast
    from torch.autograd.profiler import _is_profiler_enabled  # noqa: F401 (read anew on each call)

is_on: Callable[[], bool] = functools.partial(vars(profiler).__getitem__, "_is_profiler_enabled")


def span(name: str, facts: Mapping[str, str]) -> AbstractContextManager[None]:
    """A row. Its methods are native, so no signal handler runs inside them."""
    return _RecordFunctionFast(name, (), dict(facts))
