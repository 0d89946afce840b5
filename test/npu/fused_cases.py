"""torch_npu's fused ops against plain definitions. See test_npu_device.py.

Arguments are tested on CPU tensors, which is quick, and each family once on the device.
"""

import math

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.testing import assert_close

from npucc.runtime.errors import InputError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def heads(queries=3, keys=5, batch=2):
    return [torch.randn(batch, *shape) for shape in ((4, queries, 8), (2, keys, 8), (2, keys, 6))]


def plain(query, key, value, seen=None):
    return F.scaled_dot_product_attention(query, key, value, seen, scale=0.3, enable_gqa=True)


def band(queries, keys, lowest, highest):
    return torch.ones(queries, keys, dtype=torch.bool).triu(lowest).tril(highest)


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    return y, torch.autograd.grad(y.sin().sum(), inputs)


@pytest.mark.parametrize(("layout", "device"), [*((x, "cpu") for x in LAYOUTS), ("BSH", "npu")])
def test_attention_and_its_gradients_in_each_layout(layout, device):
    arrange, inputs, hidden = LAYOUTS[layout], heads(), torch.rand(2, 1, 3, 5) < 0.3
    hidden[0, 0, 1] = True

    def fused(*inputs):
        arranged = [arrange(x).to(device) for x in inputs]
        options = {"atten_mask": hidden.to(device, torch.uint8), "scale": 0.3}
        return torch_npu.npu_fusion_attention(*arranged, 4, layout, **options)[0].cpu()

    expected = with_gradients(lambda *inputs: arrange(plain(*inputs, ~hidden)), inputs)
    assert_close(with_gradients(fused, inputs), expected)


@pytest.mark.parametrize(
    ("options", "lowest", "highest"),
    [
        ({"sparse_mode": 2}, -9, 0),
        ({"sparse_mode": 3}, -9, 2),
        ({"sparse_mode": 3, "atten_mask": None}, -9, 9),
        ({"sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0}, 1, 2),
        ({"pre_tockens": 1, "next_tockens": 1, "atten_mask": torch.zeros(3, 5).bool()}, -1, 1),
        ({"sparse_mode": 1, "next_tockens": 0, "atten_mask": torch.zeros(3, 5).bool()}, -9, 9),
    ],
)
def test_sparse_modes(options, lowest, highest):
    inputs, options = heads(), {"atten_mask": TRIANGLE, "scale": 0.3} | options
    result = torch_npu.npu_fusion_attention(*inputs, 4, "BNSD", **options)[0]
    assert_close(result, plain(*inputs, band(3, 5, lowest, highest)))


def test_position_bias_and_the_statistics_of_the_softmax():
    (query, key, value), bias = heads(), torch.randn(1, 4, 3, 5)
    results = torch.ops.npu.npu_fusion_attention(query, key, value, 4, "BNSD", bias, scale=0.3)
    scores = (query @ key.repeat_interleave(2, 1).mT + bias) * 0.3
    assert_close(results[0], plain(query, key, value, bias * 0.3))
    assert_close(results[1], scores.amax(-1, True).expand(2, 4, 3, 8))
    assert_close((results[1] + results[2].log())[..., 7], scores.logsumexp(-1))


def test_attention_drops_weights_after_its_softmax():
    x, identity = torch.zeros(1, 1, 16, 16), torch.eye(16).view(1, 1, 16, 16)
    weights = torch_npu.npu_fusion_attention(x, x, identity, 1, "BNSD", keep_prob=0.8)[0]
    assert_close(weights.unique(), torch.tensor([0, 1 / 16 / 0.8]))
    assert 0.7 < weights.count_nonzero() / 256 < 0.9


def packed(sequences):
    return torch.cat([x[0].transpose(0, 1) for x in sequences])


def test_packed_sequences_do_not_see_each_other():
    sequences = [heads(2, 3, 1), heads(0, 0, 1), heads(4, 4, 1)]
    ends = {"actual_seq_qlen": (2, 2, 6, 0), "actual_seq_kvlen": (3, 3, 7, 0)}
    options = {"atten_mask": TRIANGLE, "sparse_mode": 3, "scale": 0.3} | ends
    inputs = [packed(each) for each in zip(*sequences)]
    result, by_head, *_ = torch_npu.npu_fusion_attention(*inputs, 4, "TND", **options)
    expected = plain(*sequences[0], band(2, 3, -9, 1)), plain(*sequences[2], band(4, 4, -9, 0))
    assert_close(result, packed(expected))
    by_token = torch_npu.npu_fusion_attention(*inputs, 4, "TND", softmax_layout="TND", **options)[1]
    assert_close(by_head[:2].view(4, 2, 8).transpose(0, 1), by_token[:2])


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_decoding_from_a_paged_cache(device):
    query, key, value = heads(1, 8)
    table, lengths = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32), [7, 3]
    order = table.flatten().argsort()
    caches = [LAYOUTS["BSH"](x).reshape(4, 4, -1)[order].to(device) for x in (key, value)]
    seen = (torch.arange(8) < torch.tensor(lengths)[:, None])[:, None, None]
    options = {"block_table": table.to(device), "block_size": 4, "num_heads": 4}
    options |= {"num_key_value_heads": 2}
    expected = plain(query, key, value, seen)
    result, logarithm = torch_npu.npu_fused_infer_attention_score(
        query[:, :, 0].to(device),
        *caches,
        input_layout="TND",
        actual_seq_lengths=[1, 2],
        actual_seq_lengths_kv=lengths,
        scale=0.3,
        softmax_lse_flag=True,
        **options,
    )
    scores = (query @ key.repeat_interleave(2, 1).mT * 0.3).masked_fill(~seen, -math.inf)
    assert_close((result.cpu(), logarithm.cpu()), (expected[:, :, 0], scores.logsumexp(-1)))
    options |= {"input_layout": "BNSD", "actual_seq_lengths": lengths, "scale_value": 0.3}
    result = torch_npu.npu_incre_flash_attention(query.to(device), *caches, **options)
    assert_close(result.cpu(), expected)


def test_one_token_takes_a_mask_for_each_item():
    inputs, hidden = heads(1, 5), torch.tensor([[0, 0, 1, 0, 1], [1, 0, 0, 0, 0]]).bool()
    options = {"num_heads": 4, "num_key_value_heads": 2, "scale_value": 0.3, "input_layout": "BNSD"}
    for op in (torch_npu.npu_incre_flash_attention, torch_npu.npu_prompt_flash_attention):
        assert_close(
            op(*inputs, atten_mask=hidden, **options), plain(*inputs, ~hidden[:, None, None])
        )


def test_a_padded_prompt():
    query, key, value = heads(4, 4)
    result = torch_npu.npu_prompt_flash_attention(
        query,
        key,
        value,
        atten_mask=TRIANGLE[:4, :4],
        actual_seq_lengths=[4, 2],
        actual_seq_lengths_kv=[4, 2],
        num_heads=4,
        num_key_value_heads=2,
        scale_value=0.3,
        input_layout="BNSD_BSND",
    )
    expected = plain(query, key, value, band(4, 4, -9, 0)).transpose(1, 2)
    expected[1, 2:] = 0
    assert_close(result, expected)


def test_autocast_leaves_a_fused_op_alone():
    inputs = [x.npu().requires_grad_() for x in heads()]
    with torch.autocast("npu"):
        result = torch_npu.npu_fusion_attention(*inputs, 4, "BNSD", scale=0.3)[0]
    assert_close(result.cpu(), plain(*(x.cpu() for x in inputs)))


def test_rotary_embeddings():
    query, key, angles = torch.randn(2, 3, 4, 8), torch.randn(2, 3, 2, 8), torch.randn(2, 3, 1, 4)
    cos, sin = angles.cos().repeat(1, 1, 1, 2), angles.sin().repeat(1, 1, 1, 2)

    def rotated(real, imaginary):
        turned = torch.complex(real, imaginary) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag], -1)

    interleaved = torch_npu.npu_interleave_rope(query, cos, sin)
    assert_close(interleaved, rotated(query[..., ::2], query[..., 1::2]))
    matrix = torch.eye(8).roll(4, 0) * torch.tensor([-1, 1]).repeat_interleave(4)
    by_matrix = torch_npu.npu_rotary_mul(query, cos, sin, rotate=matrix)
    assert_close(by_matrix, rotated(*query.chunk(2, -1)))
    there = [x.npu() for x in (query, key, cos, sin)]
    results = torch.ops.npu.npu_apply_rotary_pos_emb(*there)
    assert results[0] is there[0] and results[1] is there[1]
    assert_close([x.cpu() for x in results], [rotated(*x.chunk(2, -1)) for x in (query, key)])


def test_layers_with_defaults_of_their_own():
    x, gamma = torch.randn(3, 8), torch.randn(8)
    gated = x[:, :4] * F.gelu(x[:, 4:], approximate="tanh")
    assert_close(torch_npu.npu_geglu(x)[0], gated)
    assert_close(torch_npu.npu_geglu(x.roll(4, 1), activate_left=True)[0], gated)
    assert_close(torch_npu.npu_gemma_rms_norm(x, gamma)[0], F.rms_norm(x, [8], 1 + gamma, 1e-6))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_quantized_linear_layer(device):
    x, weight = torch.randn(3, 16), torch.randint(-128, 128, (16, 5), dtype=torch.int8)
    x[1], scale, bias = 0, torch.rand(5) / 100, torch.randn(5)
    small, row_scale = torch_npu.npu_dynamic_quant(x.to(device))
    assert small.cpu().abs().amax(1).tolist() == [127, 0, 127]
    restored = small.cpu() * row_scale.cpu()[:, None]
    assert ((restored - x).abs() <= row_scale.cpu()[:, None] * 0.501).all()
    options = {"pertoken_scale": row_scale, "bias": bias.to(device), "output_dtype": torch.half}
    y = torch_npu.npu_quant_matmul(small, weight.to(device), scale.to(device), **options)
    assert_close(y.cpu(), (restored @ (weight * scale) + bias).half())


def test_each_group_of_rows_has_its_own_smoothing():
    x, scales, ends = torch.randn(2, 2, 4), torch.rand(3, 4), torch.tensor([1, 1, 4])
    expected = torch_npu.npu_dynamic_quant(x * scales[torch.tensor([[0, 2], [2, 2]])])
    assert_close(torch_npu.npu_dynamic_quant(x, smooth_scales=scales, group_index=ends), expected)


def test_integer_results_and_grouped_scales():
    x, weight = torch.randint(-128, 128, (2, 4, 4), dtype=torch.int8)
    bias, scale = torch.tensor([9000, 0, -50, 7]).int(), torch.tensor([2**-6])
    exact = x.long() @ weight.long() + bias
    y = torch_npu.npu_quant_matmul(x, weight, scale, bias=bias)
    assert_close(y, (exact * scale).round().clamp(-128, 127).to(torch.int8))
    y = torch_npu.npu_quant_matmul(x, weight, scale, bias=bias, output_dtype=torch.int32)
    assert_close(y, exact.int())
    x, (scales, offsets) = torch.randn(3, 4), torch.rand(2, 2, 4)
    y = torch_npu.npu_weight_quant_batchmatmul(x, weight, scales, offsets, antiquant_group_size=2)
    assert_close(y, x @ ((weight + offsets[[0, 0, 1, 1]]) * scales[[0, 0, 1, 1]]))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_mixture_of_experts_and_its_gradients(device):
    def fused(*inputs):
        x, logits, weights = (each.to(device) for each in inputs)
        shares, experts, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, k=2)
        copies, places = torch_npu.npu_moe_token_permute(x, experts)
        options = {"group_list": experts.flatten().bincount(minlength=4), "group_list_type": 1}
        (y,) = torch_npu.npu_grouped_matmul([copies], [weights], split_item=2, **options)
        return torch_npu.npu_moe_token_unpermute(y, places, shares).cpu()

    def dense(x, logits, weights):
        shares, experts = logits.softmax(-1).topk(2)
        return torch.einsum("tk,ti,tkio->to", shares, x, weights[experts])

    inputs = torch.randn(5, 3), torch.randn(5, 4), torch.randn(4, 3, 2)
    inputs[1][:, 2] = -99  # an expert with no token
    assert_close(with_gradients(fused, inputs), with_gradients(dense, inputs))


def test_finished_tokens_go_to_no_expert():
    finished = torch.tensor([False, True])
    _, experts, rows = torch_npu.npu_moe_gating_top_k_softmax(torch.zeros(2, 3), finished, 2)
    assert (experts.tolist(), rows.tolist()) == ([[0, 1], [3, 3]], [[0, 2], [1, 3]])


def test_grouped_products_of_integers():
    x, weights = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((4, 3), (2, 3, 2)))
    scales, rows = torch.rand(2, 2), torch.rand(4)
    options = {"scale": [scales], "per_token_scale": [rows], "output_dtype": torch.float32}
    products = torch.ops.npu.npu_grouped_matmul(
        [x], [weights], group_list=torch.tensor([1, 4]), **options
    )
    dense = (x * rows[:, None]) @ (weights * scales[:, None])
    assert_close(products, [dense[0, :1], dense[1, 1:]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sink": torch.ones(4)}, UnsupportedError, "does not support sink"),
        ({"sparse_mode": 6, "atten_mask": TRIANGLE}, UnsupportedError, "sparse_mode 6"),
        ({"atten_mask": TRIANGLE[:3, :4]}, InputError, "a column for each key"),
        ({"input_layout": "BSH"}, InputError, "has rank 3"),
        ({"head_num": 3}, InputError, "head_num"),
    ],
)
def test_what_cannot_be_done_is_named(options, error, message):
    with pytest.raises(error, match=message):
        torch_npu.npu_fusion_attention(
            *heads(), **{"head_num": 4, "input_layout": "BNSD"} | options
        )
