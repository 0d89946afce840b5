"""The kind of array that a call takes and returns. NumPy's is here; torch's is npucc.tensors."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npucc.runtime.errors import InputError
from npucc.runtime.executors import Span
from npucc.runtime.expressions import Evaluator
from npucc.runtime.memory import POOLED_BYTES, ArrayBlock, borrow
from npucc.runtime.native.driver import driver
from npucc.runtime.native.ndarrays import pattern_of
from npucc.runtime.native.teams import avoiding_lost_threads
from npucc.runtime.plan import ALIGNMENT, GlobalBuffer, Layout, Plan


class Form(NamedTuple):
    """A buffer at concrete sizes. Strides count elements."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, plan: Plan, layout: Layout, position: int) -> "Form":
        return cls.at(plan.buffers[position], layout.values)

    @classmethod
    def at(cls, buffer: GlobalBuffer, values: Evaluator) -> "Form":
        shape, strides = values.each(buffer.shape), values.each(buffer.strides)
        return cls(buffer.name, buffer.dtype, shape, strides, values[buffer.nbytes])

    def is_laid_out_as(self, strides: Sequence[float]) -> bool:
        """Whether these strides put every element where this form's do."""
        pairs = zip(self.shape, self.strides, strides)
        return 0 in self.shape or all(size == 1 or ours == theirs for size, ours, theirs in pairs)


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def viewed(data: np.ndarray, form: Form) -> np.ndarray:
    """The array that a buffer's flat bytes hold."""
    dtype = numpy_dtype(form.dtype)
    strides = [stride * dtype.itemsize for stride in form.strides]
    return np.ndarray(form.shape, dtype, data, 0, strides)


class Arrays(ABC):
    """How to check, allocate and find the memory of one kind of array."""

    address_of: Callable[[Any], int]
    is_profiled: Callable[[], bool] = bool
    """Whether the arrays' library is recording a profile, whose rows `span` makes."""
    span: Span | None = None

    @abstractmethod
    def dtype_of(self, name: str, value: Any) -> str:
        """The name of an argument's dtype. Raises InputError if it is not of this kind."""

    @abstractmethod
    def fits(self, value: Any, form: Form) -> bool:
        """Whether kernels can read `value` where it lies. Its dtype and shape are right."""

    @abstractmethod
    def guard(self, values: Sequence[Any], written: Sequence[int] = ()) -> Callable[..., bool]:
        """A quick test that accepts only arguments that are just like `values`, which fit.

        Those at the positions in `written` may also be changed.
        """

    @abstractmethod
    def allocator(self, form: Form) -> Callable[[], Any]:
        """A function that returns an aligned, uninitialized array that nobody else holds."""

    @abstractmethod
    def assign(self, destination: Any, source: Any) -> None: ...

    @abstractmethod
    def require_writable(self, name: str, value: Any) -> None:
        """Raises InputError if the array may not be changed."""

    @abstractmethod
    def note_writes(self, values: Iterable[Any]) -> None:
        """Tell whatever watches these arrays that kernels write to them."""

    @abstractmethod
    def as_numpy(self, value: Any) -> np.ndarray:
        """The same memory."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray) -> Any:
        """The same memory."""

    def are_plainly_apart(self, values: Sequence[Any], written: Sequence[int]) -> bool:
        """A quick test that no written element is any other element too. False may be wrong."""
        return False

    def require_dtype(self, name: str, value: Any, taken: str) -> None:
        if (dtype := self.dtype_of(name, value)) != taken:
            raise InputError(f"{name} has dtype {dtype}, but the program takes {taken}")

    def conformed(self, value: Any, form: Form) -> Any:
        """`value` itself if it fits, else a copy that does. Raises InputError if none would."""
        self.require_dtype(form.name, value, form.dtype)
        if (shape := tuple(value.shape)) != form.shape:
            raise InputError(f"{form.name} has shape {shape}, but the program takes {form.shape}")
        return value if self.fits(value, form) else self.copied(value, form)

    def copied(self, value: Any, form: Form) -> Any:
        copy = self.allocator(form)()
        avoiding_lost_threads(self.assign, copy, value)
        return copy


class NumpyArrays(Arrays):
    def __init__(self) -> None:
        self.address_of = driver().array_address

    def dtype_of(self, name: str, value: Any) -> str:
        if not isinstance(value, np.ndarray | np.generic) or hasattr(value, "mask"):
            raise InputError(f"{name} must be a NumPy array, not {type(value).__name__}")
        return value.dtype.name

    def fits(self, value: Any, form: Form) -> bool:
        return (
            isinstance(value, np.ndarray)
            and value.dtype.isnative
            and value.flags.aligned
            and form.is_laid_out_as([stride / value.itemsize for stride in value.strides])
        )

    def guard(self, values: Sequence[Any], written: Sequence[int] = ()) -> Callable[..., bool]:
        return functools.partial(driver().arrays_match, *pattern_of(values, written))

    def allocator(self, form: Form) -> Callable[[], np.ndarray]:
        dtype, shape, address_of = numpy_dtype(form.dtype), form.shape, self.address_of
        strides = tuple(stride * dtype.itemsize for stride in form.strides)
        padded_bytes, byte = form.nbytes + ALIGNMENT, np.dtype(np.uint8)

        def view(block: ArrayBlock) -> np.ndarray:
            return np.ndarray(shape, dtype, block.owner, block.offset, strides)

        def fresh() -> np.ndarray:
            owner = np.empty(padded_bytes, byte)
            return np.ndarray(shape, dtype, owner, -address_of(owner) % ALIGNMENT, strides)

        if form.nbytes in POOLED_BYTES:
            return lambda: borrow(ArrayBlock, form.nbytes, view)
        return fresh

    def assign(self, destination: Any, source: Any) -> None:
        np.copyto(destination, source)

    def require_writable(self, name: str, value: Any) -> None:
        if isinstance(value, np.generic) or not value.flags.writeable:
            raise InputError(f"the model writes to {name}, which is read-only")

    def note_writes(self, values: Iterable[Any]) -> None:
        """NumPy keeps no count of them."""

    def as_numpy(self, value: Any) -> np.ndarray:
        return np.asarray(value)

    def from_numpy(self, array: np.ndarray) -> np.ndarray:
        return array
