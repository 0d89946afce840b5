"""Signal handlers wait for the end of a block."""

import signal
from functools import partial

import pytest

from npucc.runtime.interrupts import uninterrupted


def test_each_held_handler_runs_afterwards_even_if_another_raises(request):
    numbers, seen = [signal.SIGUSR2, signal.SIGUSR1], []

    def handler(number, frame):
        seen.append(number)
        raise TimeoutError

    for number in numbers:
        request.addfinalizer(partial(signal.signal, number, signal.signal(number, handler)))
    with pytest.raises(TimeoutError), uninterrupted():
        for number in numbers:
            signal.raise_signal(number)
        seen.append("end")
    assert seen == ["end", *numbers]
    assert [signal.getsignal(number) for number in numbers] == [handler] * 2
