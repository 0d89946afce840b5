"""Runs a plan on an Ascend card. Tested against a fake of Huawei's runtime, never on hardware."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from npucc.dialects.ascend.chip import CHIPS
from npucc.runtime.arrays import Form, viewed
from npucc.runtime.ascend.device_api import Card
from npucc.runtime.ascend.device_build import BINARY_FILE
from npucc.runtime.ascend.early_kernels import OVERRUNS_L0B
from npucc.runtime.ascend.status import new_status, raise_on_failure
from npucc.runtime.control import follow
from npucc.runtime.errors import DeviceError
from npucc.runtime.executors import Executor, Span
from npucc.runtime.interrupts import uninterrupted
from npucc.runtime.measurements import Measurement
from npucc.runtime.mirrors import DeviceMemory, Mirror, mirror_of
from npucc.runtime.plan import Layout, Plan


class Device(Executor):
    """The weights and buffers stay on the card, as does a workspace that calls take turns with."""

    def __init__(self, plan: Plan, constants: Mapping[int, np.ndarray]) -> None:
        super().__init__(plan, constants)
        for kernel in plan.kernels:
            if kernel.properties.get(OVERRUNS_L0B):
                raise DeviceError(
                    f"kernel {kernel.name} is from an earlier npucc, and may overrun the card's "
                    "L0B buffer: compile the model again"
                )
        self._card = card = _open_card(plan)
        weakref.finalize(self, card.close)
        self._lock = threading.Lock()
        if card.chip not in CHIPS:
            raise DeviceError(f"the program runs on {', '.join(CHIPS)}, not on this {card.chip}")
        self._functions = [
            card.load(
                each.files[BINARY_FILE], each.properties["entry"], each.properties["core_type"]
            )
            for each in plan.kernels
        ]
        self._uploaded: dict[int, int] = {}  # the address of each array, by its id
        self._lenders: list[Device] = []
        self._weights = self._upload_weights()
        statuses = [status for status in map(new_status, plan.kernels) if status is not None]
        self._status_address = card.allocate(max((each.nbytes for each in statuses), default=0))
        self._workspace = range(0)
        self._scratch = self._allocate_scratch()
        mixes = any(each.properties["core_type"] == "mix" for each in plan.kernels)
        self._sync_address = card.sync_address() if mixes else 0

    def run(self, layout: Layout, arguments: Sequence[np.ndarray]) -> None:
        plan = self.plan
        given = dict(zip(plan.inputs + plan.outputs, arguments, strict=True))
        mirrors = {n: mirror for n in plan.inputs[-1:] if (mirror := mirror_of(given[n]))}
        moved = {buffer: data for buffer, data in given.items() if buffer not in mirrors}
        with self._lock, self._card.selected(), ExitStack() as writing:
            *places, arena = self._reserve(list(moved.values()), layout.arena_bytes)
            addresses = {buffer: arena + offset for buffer, offset in layout.offsets.items()}
            addresses |= self._weights | dict(zip(moved, places))
            addresses |= {n: self._kept(mirror, given[n].nbytes) for n, mirror in mirrors.items()}
            addresses |= {part: addresses[whole] + at for part, (whole, at) in layout.parts.items()}
            for buffer in filter(moved.__contains__, plan.inputs):
                self._card.upload(addresses[buffer], given[buffer])

            def launches() -> Iterator[tuple[int, list[int]]]:
                first_write = plan.first_write if mirrors else None
                for number in follow(plan.steps, lambda at: self._is_true(addresses[at])):
                    if number == first_write:  # to the buffers themselves, and not to a copy
                        writing.enter_context(uninterrupted())
                    launch = plan.launches[number]
                    yield launch.kernel, [addresses[buffer] for buffer in launch.buffers]

            self._execute(launches(), layout.sizes)
            with uninterrupted():  # some outputs are the caller's inputs
                for buffer in plan.outputs:
                    if buffer in mirrors:
                        mirrors[buffer].written_on_device()
                    else:
                        form = Form.of(plan, layout, buffer)
                        self._download(addresses[buffer], given[buffer], form)

    def run_in_spans(self, span: Span, layout: Layout, arguments: Sequence[np.ndarray]) -> None:
        """The host does not wait for each launch, so it can time only all of them."""
        with span("npucc::card", {}):
            self.run(layout, arguments)

    def launch(self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> None:
        launch = next(each for each in self.plan.launches if each.kernel == kernel)
        operands, tied = len(launch.operands), {operand for _, operand in launch.ties}
        with self._lock, self._card.selected():
            places = self._reserve(buffers, arena_bytes=0)[:-1]
            for address, data in zip(places[:operands], buffers):
                self._card.upload(address, data)
            self._execute([(kernel, places)], sizes)
            for number, (buffer, address, data) in enumerate(zip(launch.buffers, places, buffers)):
                if number >= operands or buffer in tied:
                    self._card.download(address, data)

    def measure(
        self, kernel: int, buffers: Sequence[np.ndarray], sizes: Sequence[int]
    ) -> Measurement:
        raise DeviceError("npucc profiles only on its simulator; on a card, use Huawei's msprof")

    def _is_true(self, address: int) -> bool:
        """The host decides each branch, so it waits for the card there."""
        self._card.synchronize()
        self._card.download(address, predicate := np.zeros(1, np.uint8))
        return bool(predicate[0])

    def _download(self, address: int, data: np.ndarray, form: Form) -> None:
        """Only the elements, since the gaps between them may be another array's."""
        elements = viewed(data, form)
        if elements.nbytes == data.nbytes:
            self._card.download(address, data)
        else:
            self._card.download(address, whole := np.empty_like(data))
            np.copyto(elements, viewed(whole, form))

    def _kept(self, mirror: Mirror, nbytes: int) -> int:
        """The address of a program's buffers, which stay on the card for all its plans."""
        if mirror.memory is None:
            address = self._card.allocate(nbytes)
            weakref.finalize(mirror, self._selecting, self._card.free, address)
            moves = (self._card.upload, self._card.download)
            mirror.memory = DeviceMemory(
                address, *(functools.partial(self._selecting, move, address) for move in moves)
            )
        mirror.to_device()
        return mirror.memory.address

    def _selecting(self, action: Callable[..., None], *arguments: Any) -> None:
        with self._card.selected():
            action(*arguments)

    def _upload_weights(self) -> dict[int, int]:
        """The address of each constant. One that another plan has on the card is borrowed."""
        addresses, missing = {}, {}
        for key, data in {id(data): data for data in self.constants.values()}.items():
            if lender := _holders.get(key):
                self._lenders.append(lender)
                addresses[key] = lender._uploaded[key]
            else:
                missing[key] = data
        *offsets, nbytes = _offsets(self.plan, (data.nbytes for data in missing.values()))
        start = self._card.allocate(nbytes)
        for (key, data), offset in zip(missing.items(), offsets):
            self._card.upload(start + offset, data)
            addresses[key] = self._uploaded[key] = start + offset
            _holders[key] = self
        return {buffer: addresses[id(data)] for buffer, data in self.constants.items()}

    def _allocate_scratch(self) -> list[list[int]]:
        """The addresses of each kernel's own workspaces. Kernels run in turn, so they share."""
        offsets = [
            _offsets(self.plan, kernel.properties.get("workspaces", ()))
            for kernel in self.plan.kernels
        ]
        nbytes = max((each[-1] for each in offsets), default=0)
        start = self._card.allocate(nbytes) if nbytes else 0
        return [[start + offset for offset in each[:-1]] for each in offsets]

    def _reserve(self, buffers: Sequence[np.ndarray], arena_bytes: int) -> list[int]:
        """An address for each buffer, and then the arena's."""
        offsets = _offsets(self.plan, (data.nbytes for data in buffers))
        nbytes = max(offsets[-1] + arena_bytes, 1)
        if nbytes > len(self._workspace):
            outgrown, self._workspace = self._workspace, range(0)
            if outgrown:
                self._card.free(outgrown.start)
            start = self._card.allocate(nbytes)
            self._workspace = range(start, start + nbytes)
        return [self._workspace.start + offset for offset in offsets]

    def _execute(self, launches: Iterable[tuple[int, list[int]]], sizes: Sequence[int]) -> None:
        try:
            for index, addresses in launches:
                self._start(index, addresses, sizes)
        finally:
            self._card.synchronize()  # whatever happened, nothing may still use the workspace

    def _start(self, index: int, addresses: list[int], sizes: Sequence[int]) -> None:
        """A kernel with checks is also waited for, since later ones may trust what it checked."""
        kernel, card = self.plan.kernels[index], self._card
        cores, addresses = kernel.properties["cores"], addresses + self._scratch[index]
        numbers = [sizes[position] for position in kernel.properties["size_arguments"]]
        if kernel.properties["core_type"] == "mix":
            numbers.append(self._sync_address)
        if (status := new_status(kernel)) is None:
            card.launch(self._functions[index], cores, addresses + numbers)
            return
        card.upload(self._status_address, status)
        card.launch(self._functions[index], cores, [*addresses, self._status_address, *numbers])
        card.synchronize()
        card.download(self._status_address, status)
        raise_on_failure(kernel, status)


_holders: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()
"""Who has uploaded each array, by its id. That is unique while the holder keeps the array."""


def _open_card(plan: Plan) -> Card:
    """Raises one error that names everything that is missing."""
    unbuilt = (
        "the program has no device binaries, since the CANN toolkit's hivmc was not installed "
        "where it was compiled"
    )
    if all(BINARY_FILE in kernel.files for kernel in plan.kernels):
        return Card()
    try:
        Card().close()
    except DeviceError as error:
        raise DeviceError(f"{unbuilt}; also, {error}") from error
    raise DeviceError(unbuilt)


def _offsets(plan: Plan, lengths: Iterable[int]) -> list[int]:
    """Where each buffer starts when they are packed together, and then where the last one ends."""
    return list(itertools.accumulate(map(plan.room_for, lengths), initial=0))
