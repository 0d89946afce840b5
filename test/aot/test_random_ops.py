"""Random ops ahead of time. Every program is seeded, so no test is flaky."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import TARGETS
from torch import distributions as D
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

import npucc
from npucc.capture import keyed_ops
from npucc.runtime.errors import KernelError, UnsupportedError

N = 100_000
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def seeded(function, *args, seed=0, **options):
    program = npucc.compile(function, args, **options)
    program.seed(seed)
    return program


def drawn(function, *args, **options):
    """The results of one call."""
    args = args or (torch.zeros(N),)
    return seeded(function, *args, **options)(*args)


def assert_distributed(sample, cdf):
    """Kolmogorov and Smirnov's test, which a right sample fails once in 10,000 times."""
    sample = sample.flatten().double().sort()[0]
    steps = (torch.arange(len(sample)) + 0.5) / len(sample)
    assert (cdf(sample) - steps).abs().max() * math.sqrt(len(sample)) < 2.23


def assert_frequencies(sample, weights):
    """Each count is within 4.5 standard deviations, and so exact for a weight of zero."""
    shares = torch.as_tensor(weights).double()
    shares, sample = shares / shares.sum(), sample.flatten().long()
    errors = sample.bincount(minlength=len(shares)) - shares * len(sample)
    assert (errors.abs() <= 4.5 * (len(sample) * shares * (1 - shares)).sqrt()).all()


def assert_independent(*samples):
    correlations = torch.stack([x.flatten() for x in samples]).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() * math.sqrt(samples[0].numel()) < 4.5


KNOWN_ANSWERS = """
    00000000 00000000 00000000 00000000 6b200159 99ba4efe
    ffffffff ffffffff ffffffff ffffffff 1cb996fc bb002be7
    243f6a88 85a308d3 13198a2e 03707344 c4923a9c 483df7a0
"""  # the counter, the key and the result, as Random123 publishes them


@pytest.mark.parametrize("target", TARGETS)
def test_threefry_gives_the_published_answers(target):
    words = np.array([int(word, 16) for word in KNOWN_ANSWERS.split()], np.uint32).view(np.int32)
    program = seeded(lambda x: keyed_ops.KEY(x), torch.arange(2), target=target)
    for counter, key, expected in torch.from_numpy(words).view(3, 3, 2):
        assert program(torch.cat([key, counter]).view(torch.int64)).equal(expected)


def test_numbers_depend_on_neither_target_tiles_layout_nor_dynamic_shapes():
    def function(x):
        return torch.randint(-5, 1000, x.shape), torch.randn_like(x)

    x, auto = torch.zeros(37, 53), torch.export.Dim.AUTO
    whole, normal = drawn(function, x)
    dynamic = {"dynamic_shapes": ({0: auto, 1: auto},)}
    for others in (
        drawn(function, x, target="cpu,cores=7,scratchpad_bytes=1024"),
        drawn(function, x.T.contiguous().T),
        *(seeded(function, x[:5, :9] + 0, target=target, **dynamic)(x) for target in TARGETS),
    ):
        torch.testing.assert_close(others, (whole, normal))


def test_each_op_each_call_and_each_element_draws_afresh():
    x = torch.zeros(N)
    program = seeded(lambda x: (torch.rand(N), torch.rand(N), torch.rand_like(x)), x)
    samples = [*program(x), *program(x)]
    assert_independent(*samples, samples[0].roll(1), samples[0].roll(16))


def test_seeds_copies_and_files(tmp_path):
    x = torch.zeros(1000)
    program = seeded(lambda x: torch.rand_like(x), x, seed=7)
    first = program(x)
    program.save(tmp_path / "program.npu")
    other = program.copy()
    program.reset()
    second = program(x)
    assert other(x).equal(second) and npucc.load(tmp_path / "program.npu")(x).equal(second)
    samples = []
    for seed in (7, 8, 7 + 2**32, -7):
        program.seed(seed)
        samples.append(program(x))
    assert samples[0].equal(first)
    assert_independent(second, *samples)


def test_methods_share_one_generator():
    x = torch.zeros(1000)
    exported = torch.export.export(torch.nn.Dropout(), (x + 1,))
    program = npucc.compile({"a": exported, "b": exported})
    program.seed(0)
    assert_independent(program["a"](x + 1), program["b"](x + 1))


def test_check_gives_eager_the_same_draws():
    class Noisy(torch.nn.Sequential):
        def forward(self, x):
            y = super().forward(x.T).T + torch.randn_like(x)
            return y.flatten(), y.softmax(-1).multinomial(1), torch.randint(9, (5,))

    model = Noisy(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout())
    x = torch.randn(16, 8).T.contiguous()
    program = npucc.compile(model, (x,))
    report = npucc.check(program, model, (x,))
    assert report.passed and "the program's random numbers" in str(report)
    model[2].p = 0.4
    assert not npucc.check(program, model, (x,)).passed


def test_a_program_that_draws_nothing_has_no_generator():
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.RReLU()).eval()
    program = npucc.compile(model, (x := torch.randn(8),))
    torch.testing.assert_close(program(x), model(x))
    assert not program.signature.state


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_continuous_distributions(dtype):
    cases = [
        (lambda x: torch.rand(N, dtype=dtype), D.Uniform(0, 1)),
        (lambda x: x.clone().uniform_(-3, 5), D.Uniform(-3, 5)),
        (torch.randn_like, D.Normal(0, 1)),
        (lambda x: torch.normal(2.0, 3.0, (N,), dtype=dtype), D.Normal(2, 3)),
        (lambda x: torch.normal(x + 2, 3.0), D.Normal(2, 3)),
        (lambda x: torch.normal(2.0, x + 3), D.Normal(2, 3)),
        (lambda x: torch.normal(x[:1] + 2, x + 3), D.Normal(2, 3)),
        (lambda x: x.clone().exponential_(4), D.Exponential(4)),
        (lambda x: x.clone().cauchy_(1, 2), D.Cauchy(1, 2)),
        (lambda x: x.clone().log_normal_(0.5, 0.25), D.LogNormal(0.5, 0.25)),
        (lambda x: -F.rrelu(x - 1, 0.1, 0.4, training=True), D.Uniform(0.09999999, 0.40000001)),
    ]
    samples = drawn(lambda x: [draw(x) for draw, _ in cases], torch.zeros(N, dtype=dtype))
    for sample, (_, distribution) in zip(samples, cases):
        assert sample.dtype == dtype
        assert_distributed(sample, distribution.cdf)


def test_discrete_distributions():
    cases = [
        (lambda x: torch.randint(7, (N,)), [1] * 7),
        (lambda x: torch.randint_like(x, -2, 3, dtype=torch.int8) + 2, [1] * 5),
        (lambda x: torch.randint(-(2**63), 2**62, (N,)) // 2**62 + 2, [1] * 3),
        (lambda x: torch.randint(3 * 2**40, (N,)) % 3, [1] * 3),
        (lambda x: x.long().random_() // 2**61, [1] * 4),
        (lambda x: x.to(torch.uint8).random_(), [1] * 256),
        (lambda x: x.bool().random_(), [1, 1]),
        (lambda x: x.clone().random_(3), [1] * 3),
        (lambda x: torch.bernoulli(x + 0.2), [4, 1]),
        (lambda x: x.int().bernoulli_(x[:1].double() + 0.75), [1, 3]),
        (lambda x: x.clone().bernoulli_(0.0), [1, 0]),
        (lambda x: x.clone().bernoulli_(1.0), [0, 1]),
        (lambda x: x.int().geometric_(0.5).clamp(max=4), [0, 4, 2, 1, 1]),
        (lambda x: F.gumbel_softmax(x.view(-1, 2) + torch.arange(1, 3).log()).argmax(1), [1, 2]),
    ]
    samples = drawn(lambda x: [draw(x) for draw, _ in cases])
    for sample, (_, weights) in zip(samples, cases):
        assert_frequencies(sample, weights)


@pytest.mark.parametrize("dtype", FLOATS)
def test_no_draw_rounds_out_of_its_range(dtype):
    def function(x):
        narrow = x.clone().uniform_(1, 1 + 2 * torch.finfo(dtype).eps)
        rare = x.clone().exponential_(1e5)
        return torch.rand_like(x), narrow, rare, torch.randint_like(x, 250, 256)

    unit, narrow, rare, whole = drawn(function, torch.zeros(N, dtype=dtype))
    assert 0 <= unit.min() < 0.01 and 0.99 < unit.max() < 1
    assert narrow.unique().tolist() == [1, 1 + torch.finfo(dtype).eps]
    assert rare.min() > 0
    assert whole.unique().tolist() == list(range(250, 256))


def test_dropouts():
    def function(x):
        scores = x.new_zeros(1, 100, 32, 4)
        values = torch.eye(32).expand(1, 100, 32, 32)
        attention = F.scaled_dot_product_attention(scores, scores, values, dropout_p=0.75)
        kinds = F.dropout(x, 0.2), F.dropout(x, 1.0), F.dropout2d(x, 0.2)
        return *kinds, F.alpha_dropout(torch.randn_like(x), 0.2, training=True), attention

    plain, none, features, alpha, attention = drawn(function, torch.ones(50, 100, 4, 5))
    assert plain.unique().tolist() == features.unique().tolist() == [0, 1.25]
    assert_frequencies(plain > 0, [1, 4])
    assert not none.any()
    assert features.equal(features[..., :1, :1].expand_as(features))
    assert_frequencies(features[..., 0, 0] > 0, [1, 4])
    assert abs(alpha.mean()) < 0.015 and abs(alpha.std() - 1) < 0.015
    assert attention.unique().tolist() == [0, 1 / 8]
    assert_frequencies(attention > 0, [3, 1])


WEIGHTS = torch.tensor([0, 1, 0, 6, 3, 0, 0, 2, 0.0])


@pytest.mark.parametrize("target", TARGETS)
def test_one_sample_of_each_row_at_any_scale(target):
    scales = torch.tensor([1e-30, 1, 5e37]).repeat(1000)[:, None]
    sample = drawn(lambda p: p.multinomial(1), WEIGHTS * scales, target=target)
    assert sample.shape == (3000, 1)
    assert_frequencies(sample, WEIGHTS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_samples_with_replacement(dtype):
    def function(p):
        return p.multinomial(N, replacement=True), p[0].multinomial(N, replacement=True)

    rows, single = drawn(function, torch.stack([WEIGHTS, WEIGHTS.flip(0) * 2.0**-99]).to(dtype))
    assert_frequencies(rows[0], WEIGHTS)
    assert_frequencies(rows[1], WEIGHTS.flip(0))
    assert_frequencies(single, WEIGHTS)
    assert_independent(*rows, single)


def test_samples_without_replacement():
    weights = WEIGHTS.repeat(20_000, 1)
    program = seeded(lambda p: p.multinomial(4), weights)
    sample = program(weights)
    assert (sample.sort()[0] == WEIGHTS.nonzero().flatten()).all()
    assert_frequencies(sample[:, 0], WEIGHTS)
    assert_frequencies(sample[sample[:, 0] == 3, 1], WEIGHTS.index_fill(0, torch.tensor(3), 0))
    weights[7, 1] = 0
    with pytest.raises(KernelError, match="fewer probabilities above zero than samples"):
        program(weights)


def test_every_permutation_is_as_likely():
    x = torch.zeros(3)
    program = seeded(lambda x: torch.randperm(x.shape[0], dtype=torch.int32), x)
    _, counts = torch.stack([program(x) for _ in range(3000)]).unique(dim=0, return_inverse=True)
    assert_frequencies(counts, [1] * 6)
    assert drawn(lambda x: torch.randperm(N)).sort()[0].equal(torch.arange(N))


def test_bad_parameters_that_are_data_are_errors():
    def function(weights, p, std):
        return weights.multinomial(1), p.bernoulli(), torch.normal(0.0, std)

    program = npucc.compile(function, tuple(torch.ones(3, 2, 9)))
    for position, value, message in [
        *((0, bad, "inf, nan or a negative") for bad in (-1, math.inf, math.nan)),
        (0, 0, "all zero"),
        *((1, bad, "between 0 and 1") for bad in (-1, 2, math.nan)),
        (2, -1, "0 or more"),
    ]:
        args = torch.ones(3, 2, 9)
        args[position, 1] = value
        with pytest.raises(KernelError, match=message):
            program(*args)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.clone().uniform_(2, 1), "from=2 > to=1"),
        (lambda x: torch.randint(1000, (3,), dtype=torch.int8), "out of bounds"),
        (lambda x: torch.rand_like(x.long()), "not implemented for 'Long'"),
        (lambda x: x.multinomial(4), "cannot take 4 samples of 3"),
        (lambda x: torch.rand(3, generator=torch.default_generator), "a generator of its own"),
        (torch.poisson, "poisson: no lowering"),
    ],
)
def test_what_cannot_be_drawn_is_refused(function, message):
    with pytest.raises(UnsupportedError, match=message):
        npucc.compile(function, (torch.ones(3),))


@pytest.mark.parametrize("target", TARGETS)
def test_each_turn_of_a_loop_draws_afresh(target):
    def function(x):
        def turn(done, rows):
            row = torch.cond(done >= 0, torch.rand_like, torch.zeros_like, (rows[0],))
            return done + 1, torch.cat([rows[1:], row[None]])

        start = torch.zeros((), dtype=torch.int64), x
        return torch.while_loop(lambda done, _: done < 3, turn, start)[1]

    program = seeded(function, x := torch.zeros(3, 500), target=target)
    assert_independent(*program(x), *program(x))


def test_loops_in_loops_and_over_rows():
    def function(x):
        def outer(done, rows):
            fresh = map_rows(lambda row: row + torch.rand_like(row), x)
            return done + 1, torch.cat([rows[len(x) :], fresh])

        start = torch.zeros((), dtype=torch.int64), x.repeat(2, 1)
        looped = torch.while_loop(lambda done, _: done < 2, outer, start)[1]
        last, scanned = scan(lambda _, row: (torch.rand(500), row + torch.rand(500)), x[0] + 0, x)
        return torch.cat([looped, scanned, last[None], torch.rand_like(x)])

    program = seeded(function, x := torch.zeros(3, 500))
    assert_independent(*program(x))
    assert npucc.check(program, function, (x,)).passed


def test_a_loop_whose_test_draws():
    def function(x):
        return torch.while_loop(lambda n: torch.rand(()) < 0.5, lambda n: (n + 1,), (x,))[0]

    program = seeded(function, x := torch.zeros((), dtype=torch.int64))
    assert_frequencies(torch.stack([program(x) for _ in range(2000)]).clamp(max=3), [4, 2, 1, 1])
