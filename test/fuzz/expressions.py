"""The statements that programs are made of. Each function gives the text of one that uses `x`.

They need not be valid: a statement that eager refuses is drawn again.
"""

import math

KINDS = []


def kind(weight):
    def register(function):
        KINDS.extend([function] * weight)
        return function

    return register


def _broadcasting(draw, x):
    """An earlier value, or a new input whose shape broadcasts with that of `x`."""
    if draw.chance(0.4):
        return draw.value()
    dims = [size if draw.chance(0.65) else 1 for size in x.sizes][draw.pick(0, 0, 0, 1, 2) :]
    return draw.input(dims, x.dtype if draw.chance(0.85) else None)


@kind(2)
def unary(draw, x):
    return draw.pick(
        *(f"{x}.{op}()" for op in ("neg", "abs", "relu", "tanh", "sigmoid", "sin", "erf", "sign")),
        *(f"F.gelu({x})", f"F.silu({x})", f"{x}.clamp(-1, 2)", f"{x} * 3", f"{x} + 0.5"),
        *(f"{x}.clamp(max=3).exp()", f"({x}.abs() + 1).log()", f"({x} * {x} + 1).rsqrt()"),
        *(f"{x} > 0", f"{x} + {x}.shape[-1]", f"{x}.to({draw.dtype()})"),
        f"{x}.tril({draw.pick(-1, 0, 2)})",
    )


@kind(4)
def binary(draw, x):
    y = _broadcasting(draw, x)
    return draw.pick(
        *(f"{x} + {y}", f"{x} * {y}", f"{y} - {x}", f"{x} / ({y}.abs() + 1)", f"{x} < {y}"),
        *(f"torch.maximum({x}, {y})", f"torch.where({y} > 0, {x}, {draw.pick(-1, y)})"),
        *(f"{x}.masked_fill({y} > 0, 2)", f"{x}.addcmul({y}, {x}, value=2)"),
        f"{x}.lerp({y}, {draw.pick(0.25, 0.75)})",
    )


@kind(4)
def view(draw, x):
    dim, other, size = draw.dim(x), draw.dim(x), draw.pick(2, 2, 3, 4, 8)
    ends = [draw.pick("", "", 0, 1, 2, -1, -3, 9) for _ in range(2)]
    cut = ":, " * dim + f"{ends[0]}:{ends[1]}:{draw.pick(1, 1, 2, 3, 8)}"
    return draw.pick(
        *(f"{x}[{cut}]", f"{x}[{cut}]", f"{x}.select({dim}, {draw.pick(0, 1, -1)})"),
        *(f"{x}.permute({draw.order(x.rank)})", f"{x}.transpose({dim}, {other}).contiguous()"),
        *(f"{x}.flatten({dim})", f"{x}.flatten(0, {dim})", f"{x}.unflatten({dim}, ({size}, -1))"),
        *(f"{x}.unflatten({dim}, (-1, {size}))", f"{x}.unsqueeze({dim})", f"{x}.squeeze({dim})"),
        *(f"{x}.flip({draw.dims(x)})", f"{x}.roll({size}, {dim})"),
        *(f"{x}.expand({size}, *{x}.shape)", f"{x}.reshape({x}.shape[::-1])"),
        *(f"{x}.repeat_interleave({size}, {dim})", f"{x}.chunk({size}, {dim})[-1]"),
        *(f"{x}.unfold({dim}, {size}, {draw.pick(1, 2)})", f"{x}.diagonal(0, {dim}, {other})"),
        *(f"F.pixel_shuffle({x}, 2)", f"F.pixel_unshuffle({x}, 2)"),
    )


@kind(2)
def join(draw, x):
    dim = draw.dim(x)
    sizes = [draw.size() if n == dim else size for n, size in enumerate(x.sizes)]
    y = draw.input(sizes, x.dtype) if draw.chance(0.6) else draw.value()
    padding = [draw.pick(0, 1, 2, 5, -1) for _ in range(draw.pick(2, 4))]
    return draw.pick(
        *(f"torch.cat([{x}, {y}], {dim})", f"torch.cat([{y}, {x}, {y}], {dim})"),
        *(f"torch.stack([{x}, {x} * 2], {draw.pick(dim, -1)})", f"F.pad({x}, {padding}, value=1)"),
    )


@kind(4)
def reduction(draw, x):
    dim, dims, keep = draw.dim(x), draw.dims(x), draw.chance(0.5)
    return draw.pick(
        *(f"{x}.{op}({dims}, {keep})" for op in ("sum", "mean", "amax", "amin", "logsumexp")),
        *(f"{x}.argmax({dim}, {keep})", f"{x}.min({dim}, {keep}).values", f"({x} > 1).any({dim})"),
        *(f"{x}.var({dims}, correction=0, keepdim={keep})", f"{x} - {x}.mean({dims}, True)"),
        *(f"{x}.sum({dims}, {keep})", f"{x}.cumsum({dim})"),
        f"torch.linalg.vector_norm({x}, {draw.pick(1, 2, 'inf')}, {dims}, {keep})",
    )


def order(draw, x):
    """Eager keeps ties in order only in some of these, so the others give just their values."""
    dim, flag = draw.dim(x), draw.chance(0.5)
    k = draw.pick(1, 1, 2, 3, 8, f"{x}.shape[{dim}] // 2", f"{x}.shape[{dim}]")
    field = draw.pick("values", "indices")

    def table(*rows):
        return f"{draw.input([*rows, draw.size()], x.dtype)}.sort().values.contiguous()"

    return draw.pick(
        *[lambda: f"{x}.sort(dim={dim}, descending={flag}, stable=True).{field}"] * 3,
        *[lambda: f"{x}.topk({k}, {dim}, {flag}).values"] * 2,
        lambda: f"{x}.flatten().topk({draw.pick(1, 4, 20)}).values",
        lambda: f"{x}.kthvalue({k}, {dim}, {flag}).values",
        lambda: f"{x}.{draw.pick('median', 'nanmedian')}({dim}, {flag}).{field}",
        lambda: f"{x}.{draw.pick('median', 'nanmedian')}()",
        lambda: f"{x}.to(i32).mode({dim}, {flag}).values",
        *[lambda: f"{x}.{draw.pick('cummax', 'cummin')}({dim}).{field}"] * 2,
        lambda: f"{x}.logcumsumexp({dim})",
        lambda: f"torch.bucketize({x}.contiguous(), {table()}, right={flag})",
        lambda: f"torch.searchsorted({table(*x.sizes[:-1])}, {x}.contiguous(), right={flag})",
        lambda: f"torch.isin({x}.to(i32), {draw.input([draw.size()], 'i32')}, invert={flag})",
    )()


@kind(3)
def norm(draw, x):
    dim = draw.dim(x)
    shape, channels = f"{x}.shape[{dim}:]", x.sizes[1:2]
    groups = math.gcd(12, *(size for sizes in channels for size in sizes))

    def scale(sizes):
        return draw.input(sizes, x.dtype) if draw.chance(0.5) else None

    return draw.pick(
        lambda: f"{x}.{draw.pick('softmax', 'log_softmax')}({dim})",
        lambda: f"F.layer_norm({x}, {shape}, {scale(x.sizes[dim:])}, {scale(x.sizes[dim:])}, 0.1)",
        lambda: f"F.rms_norm({x}, {shape}, {scale(x.sizes[dim:])}, 0.1)",
        lambda: f"F.group_norm({x}, {groups}, {scale(channels)}, None, 0.1)",
        lambda: f"F.batch_norm({x}, None, None, {scale(channels)}, None, True, eps=0.1)",
        lambda: f"F.instance_norm({x}, eps=0.1)",
        lambda: f"{x} - {x}.mean(-1, True) - {x}.mean({[*range(max(1, x.rank - 1))]}, True)",
        lambda: f"F.local_response_norm({x}, {draw.pick(2, 3, 5)}, 0.5)",
    )()


@kind(3)
def pool(draw, x):
    n = max(1, min(3, x.rank - draw.pick(1, 2, 2)))
    size, ceil = draw.pick(1, 2, 2, 3, 3, 5, 7), draw.chance(0.3)
    window = f"{size}, {draw.pick(1, 2, 3, size)}, {draw.pick(0, size // 2)}"
    outputs = tuple(draw.pick(1, 1, 2, 3, 7) for _ in range(n))
    return draw.pick(
        f"F.avg_pool{n}d({x}, {window}, {ceil}, {draw.chance(0.5)})",
        f"F.max_pool{n}d({x}, {window}, {draw.pick(1, 1, 2)}, ceil_mode={ceil})",
        f"F.max_pool{n}d({x}, {window}, return_indices=True)[1]",
        f"F.adaptive_{draw.pick('avg', 'max')}_pool{n}d({x}, {outputs})",
    )


@kind(2)
def resample(draw, x):
    n = max(1, min(3, x.rank - 2))
    linear = ("linear", "bilinear", "trilinear")[n - 1]
    sizes = tuple(draw.pick(1, 3, 8, 21, 40) for _ in range(n))
    amount = draw.pick(f"{sizes}", "scale_factor=2", "scale_factor=0.5")
    padding, dim = [draw.pick(0, 1, 2, 5, -1) for _ in range(2 * n)], draw.dim(x)
    rows = f"{x}.shape[0]"
    image = f"{x}.to(f32)" if x.dtype == "u8" else x  # eager weighs bytes in fixed point

    def places(*shape):
        return f"{draw.input(shape, 'i64')}.remainder({rows})"

    return draw.pick(
        lambda: f"F.interpolate({x}, scale_factor={draw.pick(2, 4)})",
        lambda: (
            f"F.interpolate({image}, {amount}, mode='{linear}', align_corners={draw.chance(0.5)})"
        ),
        lambda: f"F.interpolate({image}, {amount}, mode='bicubic', antialias={draw.chance(0.5)})",
        lambda: f"F.pad({x}, {padding}, '{draw.pick('reflect', 'replicate')}')",
        lambda: f"F.embedding_bag({places(draw.size(), draw.size())}, {x}, mode='sum')",
        lambda: f"{x}.transpose(0, {dim}).index_select({dim}, {places(draw.size())})",
        lambda: draw.pick(
            f"{x}.erfc()", f"({x}.abs() + 1).lgamma()", f"{x}.tanh().mul(0.9).erfinv()"
        ),
    )()


@kind(4)
def product(draw, x):
    *batch, depth = x.sizes or [1]
    columns = draw.size()

    def new(*sizes):
        return draw.input(sizes, x.dtype)

    return draw.pick(
        lambda: f"{x} @ {new(depth, columns)}",
        lambda: f"{x} @ {new(*batch[:-1], depth, columns)}",
        lambda: f"{new(columns, *batch[-1:])} @ {x}",
        lambda: f"{x} @ {x}.mT",
        lambda: f"F.linear({x}, {new(columns, depth)}, {new(columns)})",
        lambda: f"F.linear({x}, {new(columns, depth)}).relu()",
    )()


@kind(1)
def integer_product(draw, x):
    rows, depth = [1, 1, *x.sizes][-2:]
    if x.dtype not in ("i8", "u8") or x.rank != 2:
        x = draw.input([rows, depth], draw.pick("i8", "i8", "u8"))
    w = draw.input([depth, draw.size()], "i8")
    # Eager's is wrong for some strides of a dim of size one, which a view sets to the usual ones.
    product = f"torch._int_mm({x}.view({x}.shape), {w}.view({w}.shape))"
    return product + draw.pick("", "", ".to(f32) * 0.25", ".clamp(-128, 127).to(i8)")


def _dequantized(draw, sizes, dtype):
    """Levels of four or eight bits, with a zero and a scale for all, for a row, or for a group."""
    *rows, depth = sizes
    kind = draw.pick("i8", "i8", "u8")
    levels = f"({draw.input(sizes, kind)}{draw.pick('', ' * 37')})"
    levels = draw.pick(levels, levels, f"({levels} & 15)", f"({levels} >> 4)")
    if depth % 2 == 0 and draw.chance(0.25):
        packed = draw.input([*rows, depth // 2], "u8")
        halves = f"[{packed} * 37 & 15, {packed} >> 4]"
        levels = draw.pick(f"torch.stack({halves}, -1).flatten(-2)", f"torch.cat({halves}, -1)")
    group = draw.pick(4, 8, 12, 16, 32, 32, 64, depth)

    def factor(dtype):
        coarse = draw.input([*(draw.pick(n, n, n, 1) for n in rows), -(-depth // group)], dtype)
        return f"{coarse}.repeat_interleave({group}, -1)[..., :{depth}]"

    zero = draw.pick(lambda: 0, lambda: 0, lambda: 8, lambda: factor("i8"), lambda: factor(dtype))()
    offset = f" + {factor(dtype)}" if draw.chance(0.1) else ""
    return f"(({levels}.to({dtype}) - {zero}) * {factor(dtype)}{offset})"


def dequantized_product(draw, x):
    """The depth is new, since it must be static. What comes from `x` is the rows."""
    depth, columns = draw.pick(8, 24, 30, 32, 64, 96, 100, 256, 1664), draw.pick(1, 5, 16, 40, 130)
    rows, dtype = x.sizes[-2:] or [1], draw.pick("f32", "f32", "f32", "bf16")

    def left(*sizes):
        return _dequantized(draw, sizes, dtype) if draw.chance(0.6) else draw.input(sizes, dtype)

    def right(*sizes):
        return _dequantized(draw, sizes, dtype)

    def tied():
        places = draw.input(rows, "i64", below=columns)
        return f"(lambda t: t[{places}] @ t.mT)({right(columns, depth)})"

    def filters(taps):
        return f"{right(columns, taps, taps, 32)}.permute(0, 3, 1, 2)"

    return draw.pick(
        *[lambda: f"F.linear({left(*rows, depth)}, {right(columns, depth)})"] * 4,
        lambda: f"{left(*rows, depth)} @ {right(*rows[:-1], columns, depth)}.mT",
        lambda: f"{right(columns, depth)} @ {left(*rows, depth)}.mT",
        lambda: f"{left(*rows, columns)} @ {right(columns, depth)}",
        lambda: f"{left(*rows, 300)}.softmax(-1) @ {right(300, 32)}",
        lambda: (
            f"F.conv2d({left(2, 5, rows[-1], 32)}.permute(0, 3, 1, 2), "
            f"{filters(draw.pick(1, 3))}, padding={draw.pick(0, 1)})"
        ),
        tied,
    )()


@kind(1)
def attention(draw, x):
    *batch, queries, depth = [1, 1, *x.sizes][-max(2, x.rank) :]
    keys = draw.pick(queries, queries, draw.size(), 257, 700)
    k, v = (draw.input([*batch, keys, depth], x.dtype) for _ in range(2))
    scores = f"({x} @ {k}.mT * 0.25)"
    future = f"torch.ones({x}.shape[-2], {k}.shape[-2], dtype=b8).triu(1)"
    fused = "F.scaled_dot_product_attention"
    return draw.pick(
        lambda: f"{fused}({x}, {k}, {v}, is_causal={draw.chance(0.5)})",
        lambda: f"{fused}({x}, {k}, {v}, {draw.input([queries, keys], 'b8')})",
        lambda: f"{scores}.softmax(-1) @ {v}",
        lambda: f"{scores}.masked_fill({future}, -inf).softmax(-1) @ {v}",
    )()


@kind(1)
def cached_attention(draw, x):
    """A few queries, perhaps of grouped heads, under a mask that follows from a position."""
    *batch, _, depth = [1, 1, *x.sizes][-max(2, x.rank) :]
    keys = draw.pick(draw.size(), 257, 512, 768, 1024)
    shared = [draw.pick(size, 1) for size in batch]
    k, v = (draw.input([*shared, keys, depth], x.dtype) for _ in range(2))
    start = draw.input([*(draw.pick(size, 1) for size in batch), 1, 1], "i64", below=keys)
    q = f"{x}[..., {draw.pick(':', ':1', '-1:', ':3')}, :]"
    behind = f"{start} + torch.arange(q.shape[-2])[:, None] - torch.arange({k}.shape[-2])"
    seen = draw.pick("b >= 0", "(b >= 0) & (b < 40)", "b <= 1000", "b > 300")
    hidden = draw.pick("-inf", "torch.finfo(q.dtype).min")
    use = draw.pick(
        f"F.scaled_dot_product_attention(q, {k}, {v}, {seen})",
        f"(q @ {k}.mT * 0.25).masked_fill(~({seen}), {hidden}).softmax(-1) @ {v}",
        f"(q @ {k}.mT / 4 + torch.where({seen}, 0, {hidden}).to(q.dtype)).softmax(-1) @ {v}",
    )
    return f"(lambda q: (lambda b: {use})({behind}))({q})"


@kind(1)
def tied_table(draw, x):
    rows = draw.size()
    table = draw.input([rows, [1, *x.sizes][-1]], x.dtype)
    return f"({x} + {table}[{draw.input(x.sizes[:-1] or [1], 'i64', below=rows)}]) @ {table}.mT"


@kind(1)
def near_attention(draw, x):
    """Other uses of a softmax's weights, which its rewrites must get right or leave alone."""
    *batch, _, depth = [1, 1, *x.sizes][-max(2, x.rank) :]
    keys = draw.pick(draw.size(), 130, 257, 700)
    k, v = (draw.input([*batch, keys, depth], x.dtype) for _ in range(2))
    ones = "torch.ones(s.shape[-2:], dtype=b8)"
    shift = draw.pick(-2, 0, 1, 40, 300)
    scores = draw.pick(
        *("s", "s.to(f32)", "s.tanh() * 3", "s - s[..., :1]", "s.flip(-1)"),
        f"s.masked_fill({ones}.triu({max(1, shift)}), -inf)",
        f"torch.where({ones}.triu({min(0, -shift)}) & {ones}.tril(50), s, -inf)",
    )
    weights = draw.pick("t.softmax(-1)", "(t - t.amax(-1, True)).exp()", "t.softmax(-2)")
    narrowed = f"w.to({v}.dtype)"
    use = draw.pick(
        f"{narrowed} @ {v}",
        f"{narrowed} @ {v} / (w * {narrowed}).sum(-1, True)",
        f"{narrowed} @ {v} + {narrowed} @ {k} - t.amax(-1, True)",
        f"{narrowed} @ {v} * (w * s).sum(-1, True)",
        f"{narrowed} @ {v} + w[..., :1]",
        f"w[..., :-1].to({v}.dtype) @ {v}[..., 1:, :]",
        f"{narrowed}[..., ::2] @ {v}[..., ::2, :]",
        f"{narrowed}.mT @ {x}",
    )
    return f"(lambda s: (lambda t: (lambda w: {use})({weights}))({scores}))({x} @ {k}.mT * 0.25)"


@kind(3)
def convolution(draw, x):
    n, channels = max(1, x.rank - 2), (x.sizes[1:2] or [(1,)])[0][0]
    groups = draw.pick(1, 1, 1, math.gcd(channels, 4), max(1, channels))
    each, taps = draw.pick(1, 2, 5, 16, 17) if groups < 5 else 1, draw.pick(1, 2, 3, 3, 5)
    transposed = draw.chance(0.2)
    sides = [channels, each] if transposed else [each * groups, channels // groups]
    weight = draw.input([*sides, *[taps] * n], x.dtype)
    bias = draw.input([each * groups], x.dtype) if draw.chance(0.5) else None
    options = f"{draw.pick(1, 1, 2, 3)}, {draw.pick(0, 1, taps)}, dilation={draw.pick(1, 1, 2)}"
    name = f"F.conv{'_transpose' * transposed}{n}d"
    return f"{name}({x}, {weight}, {bias}, {options}, groups={groups})"


@kind(2)
def lookup(draw, x):
    dim, count = draw.dim(x), draw.size()
    sizes = [count if n == dim else size for n, size in enumerate(x.sizes)]

    def places(sizes):
        return draw.input(sizes, "i64", below=(x.sizes or [1])[dim])

    return draw.pick(
        lambda: f"{x}.index_select({dim}, {places([count])})",
        lambda: f"{x}[{':, ' * dim}{places([count])} - 1]",
        lambda: f"{x}.gather({dim}, {places(sizes)})",
        lambda: f"{x}.index_add({dim}, {places([count])}, {draw.input(sizes, x.dtype)})",
        lambda: f"{x}.scatter_add({dim}, {places(sizes)}, {draw.input(sizes, x.dtype)})",
    )()


@kind(3)
def write(draw, x):
    dim = draw.dim(x)
    one = [1 if n == dim else size for n, size in enumerate(x.sizes)]
    ends = draw.pick("1:", ":2", "1:3", "::2", "-1:", ":")
    part = f"{x}[{':, ' * dim}{ends}]"

    def place():
        return draw.input([1], "i64", below=(x.sizes or [1])[dim])

    return draw.pick(
        lambda: f"{x}.{draw.pick('add_', 'mul_', 'copy_')}({_broadcasting(draw, x)}.clone())",
        lambda: f"{part}.{draw.pick('add_', 'copy_')}({draw.input(one, x.dtype)})",
        lambda: f"{part}.{draw.pick('zero_()', 'mul_(2)', 'relu_()')}",
        lambda: f"{part}.copy_({part}.flip({dim}))",
        lambda: f"{x}.select({dim}, {draw.pick(0, -1)}).sub_({x}.sum({dim}).to({x}.dtype))",
        lambda: f"{x}.index_copy_({dim}, {place()}, {draw.input(one, x.dtype)})",
        lambda: f"{x}.index_add_({dim}, {place()}, {draw.input(one, x.dtype)})",
        lambda: (  # a check that needs the update
            f"{x}.index_copy_({dim}, {place()}, {draw.input(one, x.dtype)})"
            f".gather({dim}, ({x}.narrow({dim}, 0, 1) * 0).long())"
        ),
    )()
