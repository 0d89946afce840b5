"""How a model's nested arguments and results map to the flat inputs and outputs of its plan."""

import collections
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from npucc.runtime.errors import InputError
from npucc.runtime.expressions import Evaluator
from npucc.runtime.plan import Plan

GENERATOR = "npucc.generator"
"""The name in `Signature.state` of the random ops' hidden buffer: a seed, and a count of calls."""

Kind = Literal["array", "argument", "size", "constant", "tuple", "list", "dict", "named", "record"]
_LEAVES = ("array", "argument", "size", "constant")
_NOT_AN_ARRAY = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What an unfit argument may raise when it is measured. The call then says what is wrong."""


class Record(dict[str, Any]):
    """Stands for a class of the model's own, such as a dataclass, where that is not at hand."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass(frozen=True)
class Tree:
    """A nested value. `key` is its position or name in its parent.

    The `value` of an "array" among results is its position among the plan's outputs, and that of
    an "argument" (a mutated input that is returned) its position among the inputs. A "size" has
    an expression, a "constant" has itself, and a "named" tuple has the name of its type.

    An "array" among parameters has a `value` only if the model addresses its memory. That gives
    the `order` of its axes, outermost first, and whether it must be `at_start` of its storage.
    """

    kind: Kind
    key: str | int = ""
    value: Any = None
    children: tuple["Tree", ...] = ()

    def leaves(self, path: str = "") -> Iterator[tuple[str, "Tree"]]:
        """Each leaf with its dotted path, such as `batch.images.0`."""
        if self.kind in _LEAVES:
            yield path, self
        for child in self.children:
            yield from child.leaves(_joined(path, child.key))

    def values(self, value: Any, path: str = "") -> list[Any]:
        """What `value` holds at each leaf. Raises InputError if its structure differs."""
        if self.kind in _LEAVES:
            return [value]
        found = []
        for child, item in zip(self.children, self._items(value, path)):
            is_leaf = child.kind in _LEAVES
            found += [item] if is_leaf else child.values(item, _joined(path, child.key))
        return found

    def _items(self, value: Any, path: str) -> Sequence[Any]:
        keys = self.keys
        if self.kind in ("tuple", "list", "named"):
            if isinstance(value, (tuple, list)) and len(value) == len(keys):
                return value
            raise InputError(f"{path} must be a sequence of {len(keys)} items")
        if isinstance(value, (dict, Mapping)) and value.keys() == set(keys):
            return [value[key] for key in keys]
        if self.kind == "record" and all(hasattr(value, str(key)) for key in keys):
            return [getattr(value, str(key)) for key in keys]
        raise InputError(f"{path} must be a mapping with the keys {keys}")

    @functools.cached_property
    def keys(self) -> list[Any]:
        return [child.key for child in self.children]

    def with_outputs_at(self, positions: Mapping[int, int]) -> "Tree":
        """The same result, of a plan whose outputs have moved."""
        if self.kind == "array":
            return replace(self, value=positions[self.value])
        return replace(self, children=tuple(x.with_outputs_at(positions) for x in self.children))

    def build(self, leaves: Iterator[Any]) -> Any:
        """The nested value that holds these leaves, in order."""
        if self.kind in _LEAVES:
            return next(leaves)
        items = {child.key: child.build(leaves) for child in self.children}
        if self.kind == "named":
            return _named_tuple(self.value, tuple(items))(*items.values())
        if self.kind in ("tuple", "list"):
            return (tuple if self.kind == "tuple" else list)(items.values())
        return Record(items) if self.kind == "record" else items  # type: ignore[arg-type]


def _joined(path: str, key: str | int) -> str:
    return f"{path}.{key}" if path else str(key)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _integer(path: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{path} must be an integer, not {type(value).__name__}") from None


def _require_layout(path: str, array: Any, order: Sequence[int], at_start: bool) -> None:
    is_tensor = hasattr(array, "storage_offset")
    try:
        shape = array.shape
        strides, step = (array.stride(), 1) if is_tensor else (array.strides, array.itemsize)
        if len(shape) != len(order) or 0 in shape:
            return
    except _NOT_AN_ARRAY:
        return
    fits = not (at_start and is_tensor and array.storage_offset())
    for axis in reversed(order):
        fits &= shape[axis] == 1 or strides[axis] == step
        step *= shape[axis]
    if not fits:
        raise InputError(
            f"the model's result depends on how {path} lies in memory, so it must have no gaps"
            f"{', no storage offset' * at_start} and its axes in the order {tuple(order)}"
        )


def _is_same_constant(given: Any, compiled: Any) -> bool:
    """Strictly, because 1, 1.0 and True promote differently, and -0.0 divides differently."""
    return isinstance(given, type(compiled)) and (
        repr(float(given)) == repr(float(compiled))
        if isinstance(compiled, float)
        else given == compiled and isinstance(given, bool) == isinstance(compiled, bool)
    )


@dataclass(frozen=True)
class ArgumentExtent:
    """A free size is `(extent - offset) // scale`, from an input's axis or else an integer."""

    position: int
    axis: int | None
    scale: int = 1
    offset: int = 0
    example: int = 0


@dataclass(frozen=True)
class Condition:
    """Something that the sizes must satisfy, in the user's terms and as an expression."""

    text: str
    expression: str


@dataclass(frozen=True)
class Signature:
    """The plan's inputs are the arrays of `parameters`, and then the buffers in `state`."""

    parameters: Tree
    positional: int
    """How many of the parameters may be passed by position."""
    result: Tree
    size_sources: tuple[ArgumentExtent, ...]
    conditions: tuple[Condition, ...]
    state: tuple[str, ...]
    """The names of the buffers that it uses, and that it or another method writes."""
    mutations: tuple[tuple[int, int], ...]
    """Pairs of an input and the output that holds its new value."""

    @property
    def example_sizes(self) -> tuple[int, ...]:
        """The free sizes of the example that the model was exported with."""
        return tuple(source.example for source in self.size_sources)

    def result_names(self) -> list[tuple[str, Tree]]:
        """A name for each leaf of the result, such as `output`, `output_1` or `logits`."""
        return [
            (f"output_{path}" if path[:1].isdecimal() else path or "output", leaf)
            for path, leaf in self.result.leaves()
        ]

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = self.parameters.keys
        given = dict(zip(names[: self.positional], args), **kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != set(names):
            by_name = [f"{name}=..." for name in names[self.positional :]]
            raise InputError(
                f"the program takes ({', '.join(names[: self.positional] + by_name)}), "
                f"but got {len(args)} positional arguments and the keywords {list(kwargs)}"
            )
        return given

    def as_exported(self, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments by position or by name, just as when the model was exported."""
        names, count = self.parameters.keys, self.positional
        return tuple(named[x] for x in names[:count]), {x: named[x] for x in names[count:]}

    def flatten(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], list[int]]:
        """The arrays and the integer sizes among a call's arguments."""
        given = self.by_name(args, kwargs)
        arrays, integers = [], []
        for (path, leaf), value in zip(self._parameter_leaves, self.parameters.values(given)):
            if leaf.kind == "array":
                if leaf.value:
                    _require_layout(path, value, **leaf.value)
                arrays.append(value)
            elif leaf.kind == "size":
                integers.append(_integer(path, value))
            elif not _is_same_constant(value, leaf.value):
                raise InputError(f"{path} was compiled in as {leaf.value!r}, but is {value!r}")
        return arrays, integers

    def free_sizes(self, arrays: Sequence[Any], integers: Sequence[int]) -> tuple[int, ...]:
        """Solve for the sizes. The call checks all shapes against them."""
        sizes = []
        for source in self.size_sources:
            if source.axis is None:
                extent = integers[source.position]
            else:
                try:
                    extent = operator.index(arrays[source.position].shape[source.axis])
                except _NOT_AN_ARRAY:
                    sizes.append(source.example)
                    continue
            sizes.append((extent - source.offset) // source.scale)
        return tuple(sizes)

    def checked_sizes(self, plan: Plan, free_sizes: tuple[int, ...]) -> Evaluator:
        """Raises InputError for sizes that the program is not right for."""
        sizes = Evaluator(plan.all_sizes(free_sizes))
        for condition in self.conditions:
            if not sizes[condition.expression]:
                raise InputError(f"the program was traced only for {condition.text}")
        return sizes

    def check_integers(self, integers: Sequence[int], sizes: Evaluator) -> None:
        """An integer argument may be tied to an axis or to another one."""
        leaves = ((path, leaf) for path, leaf in self._parameter_leaves if leaf.kind == "size")
        for given, (path, leaf) in zip(integers, leaves):
            if given != sizes[leaf.value]:
                raise InputError(f"{path} is {given}, but the shapes imply {sizes[leaf.value]}")

    def result_leaves(
        self, inputs: Sequence[Any], outputs: Sequence[Any], sizes: Evaluator
    ) -> Iterator[Any]:
        for leaf in self._result_leaves:
            match leaf.kind:
                case "array":
                    yield outputs[leaf.value]
                case "argument":
                    yield inputs[leaf.value]
                case "size":
                    yield sizes[leaf.value]
                case _:
                    yield leaf.value

    @functools.cached_property
    def _result_leaves(self) -> list[Tree]:
        return [leaf for _, leaf in self.result.leaves()]

    @functools.cached_property
    def _parameter_leaves(self) -> list[tuple[str, Tree]]:
        return list(self.parameters.leaves())
