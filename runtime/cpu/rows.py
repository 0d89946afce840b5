"""What the driver's table has in common at every size, so that a new size costs little."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np

from npucc.runtime.control import Jump
from npucc.runtime.native.driver import JUMP_TO, Header, Row

_KERNEL_WORDS = int(Row.BUFFERS)  # the fields before this one are the same for all its launches


class Rows:
    """Says of each word of a table where it comes from: a kernel, a buffer, or neither."""

    def __init__(
        self,
        launches: Sequence[tuple[int, Sequence[int]]],
        steps: Sequence[int | Jump],
        first_write: int,
    ) -> None:
        """Each launch is a kernel and its buffers."""
        self.kernels = Counter(kernel for kernel, _ in launches)
        """How many rows each has."""
        self.kernel_at: dict[int, int] = {}
        """By the place of its row."""
        self.loops = any(isinstance(x, Jump) and x.to <= n for n, x in enumerate(steps))
        starts = {kernel: n * _KERNEL_WORDS for n, kernel in enumerate(self.kernels)}
        pairs = len(starts) * _KERNEL_WORDS
        fixed: dict[int, int] = dict.fromkeys(Header, 0)
        sources, places = [0] * len(Header), []
        for step in steps:
            places.append(place := len(sources))
            if isinstance(step, Jump):
                buffers: Sequence[int] = () if step.unless is None else (step.unless,)
                fixed |= dict.fromkeys(range(place, place + _KERNEL_WORDS), 0)
                sources += [0] * len(Row)
            else:
                kernel, buffers = launches[step]
                self.kernel_at[place] = kernel
                sources += [*range(starts[kernel], starts[kernel] + _KERNEL_WORDS), 0]
            fixed[place + Row.BUFFERS] = len(buffers)
            sources += (pairs + 2 * buffer + half for buffer in buffers for half in range(2))
        places.append(len(sources))
        for place, step in zip(places, steps):
            if isinstance(step, Jump):
                fixed[place + JUMP_TO] = places[step.to]
        fixed[Header.END] = len(sources)
        fixed[Header.FIRST_WRITE] = [*self.kernel_at, len(sources)][first_write]
        fixed[Header.MOST_BUFFERS] = max([1, *(len(buffers) for _, buffers in launches)])
        self._fixed = np.fromiter(fixed.values(), np.int64)
        self._sources = np.array(sources)
        self._sources[list(fixed)] = np.arange(-len(fixed), 0)

    def table(self, kernels: Sequence[Sequence[int]], places: np.ndarray) -> np.ndarray:
        """Given the first words of a row for each of `self.kernels`, and each buffer's pair."""
        words = np.fromiter(chain(*kernels), np.int64), places.ravel(), self._fixed
        return np.concatenate(words)[self._sources]
