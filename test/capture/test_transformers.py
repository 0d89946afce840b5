"""torch's own transformer layers compile whole, on their fused paths and off them."""

import pytest
import torch
from agreement import compiled, noise
from torch import nn

import npucc

PADDING = torch.arange(6) >= torch.tensor([[6], [2], [4]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(6)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, **options)


@torch.no_grad()
def test_the_fused_encoder_layer():
    layer, other = encoder_layer().eval(), encoder_layer(norm_first=True, activation="gelu").eval()

    def encode(x, causal, padding):
        return other(x), layer(x, causal), layer(x, src_key_padding_mask=padding)

    args = noise(3, 6, 8), CAUSAL, torch.arange(6) >= torch.tensor([[6], [0], [4]])
    assert_close(compiled(encode)(*args), encode(*args))


@torch.no_grad()
def test_fused_attention_with_its_weights():
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def attend(x, mask, padding):
        each = layer(x, x, x, padding, attn_mask=mask, average_attn_weights=False)
        return each, layer(x, x, x), layer(x, x, x, padding, need_weights=False)

    args = noise(3, 6, 8), CAUSAL != 0, PADDING
    assert_close(compiled(attend)(*args), attend(*args))


def test_a_decoder_trains_with_a_mask_that_is_not_said_to_be_causal():
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, dropout=0), 1)
    args, weights = (noise(6, 3, 8), noise(4, 3, 8), CAUSAL), list(decoder.parameters())
    losses = (each(*args).sin().sum() for each in (compiled(decoder), decoder))
    assert_close(*(torch.autograd.grad(loss, weights) for loss in losses))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_ahead_of_time_masks_are_data_and_padding_becomes_what_eager_makes_it():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    args, masks = (noise(3, 6, 8), noise(3, 6, 8)), {"tgt_mask": CAUSAL}
    program = npucc.compile(model, args, masks | {"src_key_padding_mask": PADDING})
    for mask, padding in ((CAUSAL, PADDING), (noise(6, 6), PADDING.flip(1))):
        masks = {"tgt_mask": mask, "src_key_padding_mask": padding}
        assert_close(program(*args, **masks), model(*args, **masks))
