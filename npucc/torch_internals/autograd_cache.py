"""The entries of AOTAutogradCache, under npucc's keys and in npucc's folder.

An entry has all that torch needs to put its wrappers and guards back around compiled graphs. But
torch's own key needs a C++ compiler and leaves out source lines, and its folder is neither private
nor bounded. So the two methods that find and keep entries hand those of our traces to a store.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch.fx import Node

from npucc.torch_internals import relying_on
from npucc.torch_internals.dispatcher import as_at_top_level
from npucc.torch_internals.size_expressions import hint_of

with relying_on("cache of AOTAutograd"):
    import torch.fx.experimental._config as shape_config
    from torch._C._dynamo.guards import GlobalStateGuard
    from torch._C._functorch import peek_interpreter_stack
    from torch._functorch import config
    from torch._functorch._aot_autograd.autograd_cache import (
        AOTAutogradCache,
        BypassAOTAutogradCache,
        check_node_safe,
        should_bundle_autograd_cache,
    )
    from torch._functorch._aot_autograd.schemas import (
        AOTAutogradCacheInfo,
        SerializableAOTDispatchCompiler,
    )
    from torch._guards import TracingContext
    from torch._ops import HigherOrderOperator

    _TORCHS_LOAD, _TORCHS_SAVE = AOTAutogradCache.try_load, AOTAutogradCache.save
    _backed_sizes = AOTAutogradCache._filter_backed_symints

__all__ = ["HigherOrderOperator", "EntryStore", "is_safe", "mark", "tracing_state", "using"]

Function = Callable[..., Any]


class EntryStore(Protocol):
    def read(self) -> Any: ...

    def write(self, value: Any) -> None: ...

    def packed(self, value: Any) -> bytes | None:
        """None if it cannot be kept."""

    def unpacked(self, data: bytes) -> Any: ...


class _Key(str):
    """torch hands this back when it saves, which may be as late as the first backward pass."""

    store: EntryStore
    loses_guards: Callable[[], bool]


@dataclasses.dataclass
class _Lookup:
    module: torch.nn.Module
    store: EntryStore
    forward: Function
    backward: Function


_lookup: ContextVar[_Lookup | None] = ContextVar("npucc_lookup", default=None)


@contextlib.contextmanager
def using(
    store: EntryStore | None, module: torch.nn.Module, forward: Function, backward: Function
) -> Iterator[Callable[[Function], Any]]:
    """Gives what makes a forward compiler one that has AOTAutograd look in the store.

    On a hit, `forward` and `backward` each make a compiled graph from what its `mark` was given.
    """
    if store is None:
        yield lambda compiler: compiler
        return
    _take_over()
    token = _lookup.set(_Lookup(module, store, forward, backward))
    try:
        yield functools.partial(SerializableAOTDispatchCompiler, object)  # type: ignore[type-var]
    finally:
        _lookup.reset(token)


def mark(compiled: Any, store: EntryStore | None, value: Any) -> Function:
    """torch saves an entry once each of its graphs has a key. Ours is the whole of `value`."""
    if store is not None:
        with as_at_top_level():
            compiled._fx_graph_cache_key = store.packed(value)
    return compiled


@dataclasses.dataclass
class _Loaded:
    """Stands in an entry for one of Inductor's graphs."""

    function: Function
    stored: Any

    def load(self, example_inputs: Any) -> Function:
        return self.function

    def post_compile(self, function: Function, settings: Any) -> Function:
        return function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stored, name)


@functools.cache
def _take_over() -> None:
    AOTAutogradCache.try_load = staticmethod(_load)  # type: ignore[method-assign]
    AOTAutogradCache.save = staticmethod(_save)  # type: ignore[method-assign]


def _load(mod: Any, args: list[Any], aot_config: Any, *others: Any, **options: Any) -> Any:
    lookup = _lookup.get()
    if lookup is None or lookup.module is not mod:
        return _TORCHS_LOAD(mod, args, aot_config, *others, **options)
    sizes = _backed_sizes(args)
    with contextlib.suppress(Exception):  # it is a miss
        if (entry := lookup.store.read()) is not None and _guards_hold(entry, sizes):
            return _wrapped(entry, lookup, args, aot_config), aot_config
    key = _Key()
    key.store, key.loses_guards = lookup.store, _watch_guards(sizes)
    wanted = AOTAutogradCacheInfo(key, time.time_ns(), forward_symints=sizes)
    return None, dataclasses.replace(aot_config, cache_info=wanted)


def _watch_guards(sizes: Sequence[torch.SymInt]) -> Callable[[], bool]:
    """An entry has the guards on these sizes, but none that tracing adds on floats."""
    shapes: Any = AOTAutogradCache._get_shape_env()
    known, kept = len(shapes.guards), {size.node._expr for size in sizes}
    return lambda: not all(each.expr.free_symbols <= kept for each in shapes.guards[known:])


def _guards_hold(entry: Any, sizes: Sequence[torch.SymInt]) -> bool:
    hints = list(map(hint_of, sizes))
    return not entry.guards_expr or AOTAutogradCache.evaluate_guards(entry.guards_expr, hints)


def _wrapped(entry: Any, lookup: _Lookup, args: list[Any], aot_config: Any) -> Function:
    def loaded(stored: Any, make: Function) -> _Loaded:
        return _Loaded(make(lookup.store.unpacked(stored.fx_graph_cache_info[0])), stored)

    entry.compiled_fw = loaded(entry.compiled_fw, lookup.forward)
    entry.compiled_bw = entry.compiled_bw and loaded(entry.compiled_bw, lookup.backward)
    return entry.wrap_post_compile(args, aot_config, {})


def _save(key: str, entry: Any, *others: Any, **options: Any) -> None:
    if not isinstance(key, _Key):
        return _TORCHS_SAVE(key, entry, *others, **options)
    if key.loses_guards():
        return None
    texts = {f"aot_{each}_graph_str": None for each in ("joint", "forward", "backward")}
    with as_at_top_level():
        key.store.write(dataclasses.replace(entry, **texts))


def is_safe(node: Node) -> bool:
    """Whether torch holds that a node of Dynamo's is traced alike in every process."""
    try:
        check_node_safe(node)
    except BypassAOTAutogradCache:
        return False
    return True


def tracing_state() -> Any:
    """The settings that a trace depends on. None if it runs code that is not in its graph."""
    context, backends = TracingContext.try_get(), torch.backends
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    if (
        not (context and shapes)
        or context.fakify_first_call
        or context.ddp_optimizer_ctx
        or should_bundle_autograd_cache()
        or torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or peek_interpreter_stack()
        or any(map(_changes_tracing, list(torch.library._impls)))
    ):
        return None
    attention = backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled()
    return (
        *(GlobalStateGuard().__getstate__(), torch.is_inference_mode_enabled()),
        *(config.get_config_copy(), shape_config.get_config_copy(), shapes.settings),  # type: ignore[attr-defined]
        *(backends.mkldnn.enabled, torch._C._get_nnpack_enabled(), attention),
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        torch.compiler.config.cache_key_tag,
    )


def _changes_tracing(registration: str) -> bool:
    """Whether someone has given an op of torch's a formula of their own."""
    namespace, _, key = registration.rpartition("/")
    is_formula = key.startswith("Composite") or key in (
        "",
        "Autograd",
        "AutogradCPU",
        "AutocastCPU",
    )
    return is_formula and namespace.startswith("aten/")
