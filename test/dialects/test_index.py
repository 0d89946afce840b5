"""The index algebra must agree with plain integers, and prove only what is true."""

import itertools
import random

import pytest

from npucc.dialects.index import Index, Size, axes_of, dot, unflatten
from npucc.dialects.tensor import dense_strides

N, M = Index.of(Size(0, hint=6)), Index.of(Size(1, hint=4))


def draw(rng, leaves, depth):
    """An index, and the same expression on plain integers."""
    if depth == 0:
        leaf = rng.choice(leaves)
        return leaf, leaf.evaluate
    (a, f), (b, g) = draw(rng, leaves, depth - 1), draw(rng, leaves, rng.randrange(depth))
    k = rng.choice([*map(Index.of, [1, 2, 3, 4, 6, 8]), N, M, 2 * M, M + 1])
    c = rng.randint(-5, 5)
    return rng.choice(
        [
            (a + b, lambda *at: f(*at) + g(*at)),
            (a - b, lambda *at: f(*at) - g(*at)),
            (a * k + b, lambda *at: f(*at) * k.evaluate(*at) + g(*at)),
            (a + c, lambda *at: f(*at) + c),
            (a // k, lambda *at: f(*at) // k.evaluate(*at)),
            (a % k, lambda *at: f(*at) % k.evaluate(*at)),
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_simplifications_and_bounds_are_sound(seed):
    rng = random.Random(seed)
    for _ in range(60):
        extents = [rng.choice([Index.of(2), Index.of(3), Index.of(4), N, M]) for _ in range(2)]
        index, plain = draw(rng, [*axes_of(extents), N], rng.randint(1, 4))
        for sizes in [(1, 1), (2, 5), (7, 3)]:
            for point in itertools.product(*(range(x.evaluate(sizes)) for x in extents)):
                value = plain(sizes, point)
                assert index.evaluate(sizes, point) == value, index
                assert value >= 0 or not index.nonnegative, index
                assert index.lower is None or index.lower.evaluate(sizes) <= value, index
                assert index.upper is None or value <= index.upper.evaluate(sizes), index
                assert index.limit is None or value <= index.limit, index


@pytest.mark.parametrize("shape", [(6, 4, 5), (N, 4, M), (6, N, M - 2), (3, (N + 1) // 2, M)])
def test_a_reshape_and_its_inverse_cancel(shape):
    shape = tuple(map(Index.of, shape))
    axes, strides = axes_of(shape), dense_strides(shape)
    assert unflatten(dot(axes, strides), shape) == axes
    (flat,) = axes_of([strides[0] * shape[0]])
    assert dot(unflatten(flat, shape), strides) == flat


def test_an_unpadded_window_is_known_to_stay_inside():
    output, tap = axes_of([(N - 3) // 2 + 1, 3])
    assert (2 * output + tap).below(N)
    assert not (2 * output + tap + 1).below(N)
