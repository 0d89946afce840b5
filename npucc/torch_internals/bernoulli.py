"""Eager's `bernoulli_`, with the same results and the same generator after it, but in vectors.

It runs on the generator's own memory and under its own lock, as eager does. A trial on a private
generator tells apart the builds of torch that draw otherwise, or lay that memory out otherwise.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from npucc.runtime.native import twister
from npucc.runtime.native.emitter import WORD_BYTES, Emitter
from npucc.runtime.native.objects import linked_forever

_SEED = 0x5EED_0123_4567_89AB
_HEAD_WORDS = 32  # of a generator, among which its engine starts
_LOCK, _LOCK_WORDS = 2, 5  # after the virtual table and the counts of references
_LEFT, _NEXT, _STATE = 8, 16, 20  # bytes into the engine, which starts with its seed

Fill = Callable[[torch.Tensor, float], torch.Tensor]


@functools.cache
def quick_bernoulli() -> Fill | None:
    """For a dense CPU tensor of bools, and a probability from 0 to 1."""
    ours, theirs = (torch.Generator().manual_seed(_SEED) for _ in range(2))
    head = (ctypes.c_int64 * _HEAD_WORDS).from_address(_address(ours))[:]
    if _SEED not in head or any(head[_LOCK : _LOCK + _LOCK_WORDS]):
        return None
    engine = head.index(_SEED) * WORD_BYTES
    fields = (_address(ours) + engine + n for n in (_LEFT, _NEXT, _STATE))
    if [ctypes.c_uint32.from_address(each).value for each in fields] != [1, 0, _SEED % 2**32]:
        return None
    fill = _filler(engine)
    got, expected = (torch.empty(1000, dtype=torch.bool, device="cpu") for _ in range(2))
    agrees = fill(got, 0.3, ours).equal(expected.bernoulli_(0.3, generator=theirs))
    return fill if agrees and ours.get_state().equal(theirs.get_state()) else None


def _address(generator: Any) -> int:
    return generator._cdata


def _filler(engine: int) -> Callable[..., torch.Tensor]:
    module = ir.Module("npucc_bernoulli")
    twister.emit(module)
    _emit_locked(Emitter(module, "locked", 4), engine)
    locked = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(*linked_forever(module, "locked", tuned=True))

    def bernoulli(
        blank: torch.Tensor, p: float, generator: torch.Generator = torch.default_generator
    ) -> torch.Tensor:
        if type(blank) is not torch.Tensor:  # a dispatch mode made it, perhaps with no memory
            return blank.bernoulli_(p, generator=generator)
        bound = math.ceil(p * 2**twister.FRACTION_BITS)
        locked(_address(generator), blank.data_ptr(), blank.numel(), bound)
        return blank

    return bernoulli


def _emit_locked(f: Emitter, engine: int) -> None:
    """The engine counts the words that are left, plus one, and those that are used."""
    generator, flips, count, bound = f.arguments
    lock, word = f.at(generator, _LOCK), f.stack(1)
    left, following, state = (f.add(generator, engine + n) for n in (_LEFT, _NEXT, _STATE))
    with f.when(f.compare(count, "==", 0)):
        f.ret()
    f.call("pthread_mutex_lock", lock)
    before = f.sub(twister.STATE_WORDS + 1, f.c_int(f.load(left)))
    used = f.call("flip", state, before, flips, count, bound)
    for field, value in ((following, used), (left, f.sub(twister.STATE_WORDS + 1, used))):
        f.store(value, word)
        f.call("memcpy", field, word, 4)
    f.ret(f.call("pthread_mutex_unlock", lock))
