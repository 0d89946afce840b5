"""Finds uses of global memory that nothing on the chip puts in order.

Nothing orders two cores of a plain kernel, or two blocks of a "mix" kernel. Within a block, flags
order the cube against both vector cores, and those two only by way of the cube.

An element's mark holds one more than the number of the core or block that wrote it, and above that
what each half of the block has done to it since the cube last did.
"""

from dataclasses import dataclass

import numpy as np

from npucc.runtime.simulator.storage import Fault, MemRef

_WRITER = 0xFF
_WROTE, _READ, _WROTE_EARLIER = (0x100, 0x200), (0x400, 0x800), (0x1000, 0x2000)
"""By half. An earlier write has been read by the cube, which later writes wait for."""


@dataclass
class ActiveCore:
    """The core that is running, and the traffic of all that have run so far."""

    number: int = 0
    half: int | None = None
    """Which vector core of block `number` it is, inside `each_half`."""
    bytes_read: int = 0
    bytes_written: int = 0

    def __str__(self) -> str:
        return f"core {self.number}" + ("" if self.half is None else f", half {self.half}")


def note_read(core: ActiveCore, view: MemRef, marks: np.ndarray) -> None:
    if view.storage.is_workspace and not marks.all():
        where = np.argwhere(marks == 0)[0].tolist()
        raise Fault(f"read of uninitialized workspace: element {where} of {view} is undefined")
    if not marks.any():
        return
    _require_own(core, marks, "reads")
    if core.half is None:
        wrote = marks & sum(_WROTE)
        marks ^= wrote
        marks |= wrote * (_WROTE_EARLIER[0] // _WROTE[0])
        return
    other = 1 - core.half
    _require_unused(marks, _WROTE[other] | _WROTE_EARLIER[other], "reads", "wrote")
    np.bitwise_or(marks, _READ[core.half], out=marks, where=marks != 0)


def note_scalar_read(core: ActiveCore, view: MemRef, marks: np.ndarray) -> None:
    """Huawei's compiler goes past the scalar unit's cache only for what the same core writes."""
    note_read(core, view, marks)
    own = 0 if core.half is None else _WROTE[core.half] | _WROTE_EARLIER[core.half]
    if own and marks.any() and not (marks & own).all():
        raise Fault("race: the scalar unit's cache misses what the cube has written")


def note_write(core: ActiveCore, marks: np.ndarray) -> None:
    if marks.any():
        _require_own(core, marks, "writes")
        if core.half is not None:
            _require_unused(marks, _WROTE[1 - core.half], "writes", "wrote")
            _require_unused(marks, _READ[1 - core.half], "writes", "read")
    marks[...] = core.number + 1 + (0 if core.half is None else _WROTE[core.half])


def _require_own(core: ActiveCore, marks: np.ndarray, deed: str) -> None:
    writers = marks & _WRITER
    if (others := writers[(writers != 0) & (writers != core.number + 1)]).size:
        raise Fault(f"race: it {deed} a byte that core {others[0] - 1} wrote")


def _require_unused(marks: np.ndarray, uses: int, deed: str, earlier: str) -> None:
    if (marks & uses).any():
        raise Fault(f"race: it {deed} a byte that the other half {earlier}")
