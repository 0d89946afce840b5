"""Everyday work beyond the stated kernels, in the form of `benchmarks/workloads.py`."""

import torch
import torch.nn.functional as F

from benchmarks.workloads import Builder, Workload, channels_last, rand

EVERYDAY: dict[str, Builder] = {}


def everyday(build: Builder) -> Builder:
    EVERYDAY[build.__name__] = build
    return build


def ids(limit: float, *shape: float) -> torch.Tensor:
    return torch.randint(round(limit), [max(1, round(size)) for size in shape])


# Products


@everyday
def causal_attention(n: float) -> Workload:
    args = tuple(rand(1, 4 * n, 2048, 64) for _ in range(3))
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), args


@everyday
def conv3x3(n: float) -> Workload:  # VGG
    args = rand(2 * n, 128, 56, 56), rand(128, 128, 3, 3) * 0.03
    return lambda x, w: F.conv2d(x, w, padding=1).relu(), args


@everyday
def transposed_conv(n: float) -> Workload:  # DCGAN
    args = rand(4 * n, 128, 32, 32), rand(128, 64, 4, 4) * 0.03
    return lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1), args


@everyday
def depthwise_conv(n: float) -> Workload:  # ConvNeXt
    args = rand(2 * n, 96, 56, 56), rand(96, 1, 7, 7) * 0.1
    return lambda x, w: F.conv2d(x, w, padding=3, groups=96), args


@everyday
def linear_bf16(n: float) -> Workload:
    return F.linear, (rand(256 * n, 1024).bfloat16(), (rand(1024, 1024) * 0.03).bfloat16())


@everyday
def transformer_encoder(n: float) -> Workload:  # eager takes its fused path
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2).eval(), (rand(4 * n, 128, 256),)


# Functions


@everyday
def sinusoids(n: float) -> Workload:
    return lambda x: torch.cat([x.sin(), x.cos()], -1), (rand(2048 * n, 256) * 100,)


@everyday
def fmod(n: float) -> Workload:
    return lambda x: x.fmod(1.7), (rand(1024 * n, 1024) * 50,)


@everyday
def lgamma(n: float) -> Workload:
    return torch.lgamma, (rand(256 * n, 1024).exp(),)


@everyday
def mish(n: float) -> Workload:
    return F.mish, (rand(512 * n, 1024),)


@everyday
def cross_entropy(n: float) -> Workload:
    return F.cross_entropy, (rand(64 * n, 32000), ids(32000, 64 * n))


@everyday
def binary_cross_entropy(n: float) -> Workload:
    return F.binary_cross_entropy_with_logits, (rand(512 * n, 1000), rand(512 * n, 1000).sigmoid())


# Order


@everyday
def top_k_vocabulary(n: float) -> Workload:
    return lambda x: x.softmax(-1).topk(50).values, (rand(8 * n, 50257),)


@everyday
def expert_routing(n: float) -> Workload:
    return lambda x: x.topk(8), (rand(4096 * n, 64),)


@everyday
def sort_rows(n: float) -> Workload:
    return lambda x: x.sort(stable=True), (rand(256 * n, 1000),)


@everyday
def median_pool(n: float) -> Workload:
    def pool(x: torch.Tensor) -> torch.Tensor:
        return x.unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2).median(-1).values

    return pool, (rand(n, 3, 256, 256),)


@everyday
def cumulative_sum(n: float) -> Workload:
    return lambda x: x.cumsum(-1), (rand(512 * n, 2000) * 0.01,)


@everyday
def cumulative_maximum(n: float) -> Workload:
    return lambda x: x.cummax(0), (rand(1_000_003 * n),)


# Resizing and sampling


@everyday
def nearest_upsampling(n: float) -> Workload:  # YOLO
    return lambda x: F.interpolate(x, scale_factor=2), (rand(n, 128, 40, 40),)


@everyday
def bilinear_upsampling(n: float) -> Workload:  # U-Net
    return lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (rand(n, 64, 64, 64),)


@everyday
def bilinear_channels_last(n: float) -> Workload:  # DeepLab
    x = channels_last(rand(n, 64, 33, 33))
    return lambda x: F.interpolate(x, (129, 129), mode="bilinear", align_corners=True), (x,)


@everyday
def bicubic_resize(n: float) -> Workload:
    return lambda x: F.interpolate(x, (384, 384), mode="bicubic"), (rand(2 * n, 3, 250, 300),)


@everyday
def trilinear_upsampling(n: float) -> Workload:
    x = rand(n, 16, 16, 24, 24)
    return lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"), (x,)


@everyday
def antialiased_resize(n: float) -> Workload:
    x = rand(2 * n, 3, 480, 640)
    return lambda x: F.interpolate(x, (224, 224), mode="bilinear", antialias=True), (x,)


@everyday
def grid_sample(n: float) -> Workload:  # optical flow
    args = rand(2 * n, 32, 64, 64), rand(2 * n, 64, 64, 2).tanh()
    return lambda x, grid: F.grid_sample(x, grid, align_corners=False), args


# Lookups


@everyday
def embedding_bag(n: float) -> Workload:
    return lambda at, table: F.embedding_bag(at, table), (ids(20000, 512 * n, 20), rand(20000, 128))


@everyday
def uneven_bags(n: float) -> Workload:  # DLRM
    offsets = F.pad(ids(10000 * n, 512 * n).sort().values, (1, 0))
    args = ids(20000, 10000 * n), rand(20000, 128), offsets
    return lambda at, table, offsets: F.embedding_bag(at, table, offsets, mode="sum"), args


@everyday
def select_columns(n: float) -> Workload:
    return lambda x, at: x.index_select(1, at), (rand(512 * n, 1024), ids(1024, 768))


@everyday
def gather(n: float) -> Workload:
    return lambda x, at: x.gather(1, at), (rand(512 * n, 1024), ids(1024, 512 * n, 512))


@everyday
def index_add(n: float) -> Workload:  # a graph network's messages
    args = rand(2000, 128), ids(2000, 10000 * n), rand(10000 * n, 128)
    return lambda x, at, rows: x.index_add(0, at, rows), args


@everyday
def scatter_add(n: float) -> Workload:
    args = rand(2000, 128), ids(2000, 10000 * n, 1), rand(10000 * n, 128)
    return lambda x, at, rows: x.scatter_add(0, at.expand_as(rows), rows), args


@everyday
def one_hot(n: float) -> Workload:
    return lambda at: F.one_hot(at, 1000).float(), (ids(1000, 512 * n),)


# Copies


@everyday
def transpose_copy(n: float) -> Workload:
    return lambda x: x.permute(0, 2, 3, 1).contiguous(), (rand(4 * n, 96, 56, 56),)


@everyday
def concatenation(n: float) -> Workload:  # DenseNet
    args = tuple(rand(2 * n, channels, 56, 56) for channels in (64, 32, 32, 32))
    return lambda a, b, c, d: torch.cat([a, b, c, d], 1), args


@everyday
def zero_padding(n: float) -> Workload:
    return lambda x: F.pad(x, (1, 2, 1, 2)), (rand(4 * n, 64, 56, 56),)


@everyday
def reflection_padding(n: float) -> Workload:  # CycleGAN
    return lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), (rand(n, 256, 64, 64),)


@everyday
def pixel_shuffle(n: float) -> Workload:
    return lambda x: F.pixel_shuffle(x, 2), (rand(n, 256, 64, 64),)


@everyday
def roll(n: float) -> Workload:  # Swin
    return lambda x: x.roll((-3, -3), (1, 2)), (rand(4 * n, 56, 56, 96),)


@everyday
def roll_columns(n: float) -> Workload:
    return lambda x: x.roll(5, -1), (rand(1024 * n, 1000),)


@everyday
def repeat(n: float) -> Workload:
    return lambda x: x.repeat(2, 3), (rand(512 * n, 300),)


@everyday
def lower_triangle(n: float) -> Workload:
    return lambda x: x.tril(), (rand(4 * n, 512, 512),)
