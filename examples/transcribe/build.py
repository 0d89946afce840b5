"""Compiles Whisper-tiny into a folder, for run.py. See docs/language-models.md.

Needs `pip install ".[examples]"`, and downloads the model's weights (150 MB) on first use.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim, ExportedProgram, export
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperProcessor

import npucc

NAME = "openai/whisper-tiny"
PROMPT_TOKENS = 4  # start, language, task, and no timestamps


class Spectrogram(torch.nn.Module):
    """Whisper's log-mel features. The Fourier transform is a product with sines and cosines."""

    def __init__(self, features: WhisperFeatureExtractor) -> None:
        super().__init__()
        self.width, self.hop = features.n_fft, features.hop_length
        waves = torch.fft.rfft(torch.hann_window(self.width, dtype=torch.float64).diag())
        self.register_buffer("waves", torch.cat([waves.real, waves.imag], 1).float())
        self.register_buffer("filters", torch.from_numpy(features.mel_filters).float())

    def forward(self, samples: Tensor) -> Tensor:
        padded = F.pad(samples[None], [self.width // 2] * 2, mode="reflect")[0]
        real, imaginary = (padded.unfold(0, self.width, self.hop)[:-1] @ self.waves).chunk(2, 1)
        levels = ((real**2 + imaginary**2) @ self.filters).clamp(min=1e-10).log10()
        return (levels.maximum(levels.max() - 8).T + 4) / 4


class Cache(torch.nn.Module):
    """The keys and values of one attention layer."""

    def __init__(self, attention: torch.nn.Module, capacity: int) -> None:
        super().__init__()
        self.attention = attention
        for name in ("keys", "values"):
            self.register_buffer(
                name, torch.zeros(1, attention.num_heads, capacity, attention.head_dim)
            )

    def store(self, x: Tensor, positions: Tensor | slice) -> None:
        self.keys[:, :, positions] = self._heads(self.attention.k_proj(x))
        self.values[:, :, positions] = self._heads(self.attention.v_proj(x))

    def attend(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        queries = self._heads(self.attention.q_proj(x))
        found = F.scaled_dot_product_attention(queries, self.keys, self.values, mask)
        return self.attention.out_proj(found[0].transpose(0, 1).flatten(1))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.attention.num_heads, -1)).transpose(0, 1)[None]


class Memory(torch.nn.Module):
    """What both methods share: for each layer the audio and the text, and the text's length."""

    def __init__(self, model: WhisperForConditionalGeneration) -> None:
        super().__init__()
        config, layers = model.config, model.get_decoder().layers
        audio = (Cache(each.encoder_attn, config.max_source_positions) for each in layers)
        text = (Cache(each.self_attn, config.max_target_positions) for each in layers)
        self.audio, self.text = torch.nn.ModuleList(audio), torch.nn.ModuleList(text)
        self.register_buffer("length", torch.tensor(0))


class Encode(torch.nn.Module):
    """Listens to 30 seconds of audio, and begins an empty text."""

    def __init__(self, spectrogram: Spectrogram, encoder: torch.nn.Module, memory: Memory) -> None:
        super().__init__()
        self.spectrogram, self.encoder, self.memory = spectrogram, encoder, memory

    def forward(self, samples: Tensor) -> None:
        heard = self.encoder(self.spectrogram(samples)[None]).last_hidden_state[0]
        for cache in self.memory.audio:
            cache.store(heard, slice(None))
        self.memory.length.zero_()


class Decode(torch.nn.Module):
    """Appends tokens to the text, and gives the likeliest next one. The first is the language."""

    def __init__(self, model: WhisperForConditionalGeneration, memory: Memory) -> None:
        super().__init__()
        self.decoder, self.head, self.memory = model.get_decoder(), model.proj_out, memory
        rules, vocabulary = model.generation_config, torch.arange(model.config.vocab_size)
        for name, tokens in [
            ("languages", list(rules.lang_to_id.values())),
            ("never", rules.suppress_tokens),
            ("never_first", rules.begin_suppress_tokens),
        ]:
            self.register_buffer(name, torch.isin(vocabulary, torch.tensor(tokens)))

    def forward(self, tokens: Tensor) -> Tensor:
        decoder, memory = self.decoder, self.memory
        positions = memory.length + torch.arange(tokens.shape[0])
        visible = torch.arange(decoder.max_target_positions) <= positions[:, None]
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[positions]
        for layer, text, audio in zip(decoder.layers, memory.text, memory.audio):
            text.store(normalized := layer.self_attn_layer_norm(x), positions)
            x = x + text.attend(normalized, visible)
            x = x + audio.attend(layer.encoder_attn_layer_norm(x))
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        length = memory.length.add_(tokens.shape[0])
        barred = self.never | (self.never_first & (length == PROMPT_TOKENS))
        barred = torch.where(length == 1, ~self.languages, barred)
        logits = self.head(decoder.layer_norm(x[-1]))
        return logits.masked_fill(barred, -torch.inf).argmax(0, keepdim=True)


@torch.no_grad()
def methods(
    model: WhisperForConditionalGeneration, features: WhisperFeatureExtractor
) -> dict[str, ExportedProgram]:
    memory = Memory(model)
    encode = Encode(Spectrogram(features), model.get_encoder(), memory)
    tokens, shapes = torch.ones(2, dtype=torch.int64), ({0: Dim("count", min=1, max=8)},)
    return {
        "encode": export(encode, (torch.zeros(features.n_samples),)),
        "decode": export(Decode(model, memory), (tokens,), dynamic_shapes=shapes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets model.npu and tokenizer.json")
    parser.add_argument("--model", default=NAME, help="a multilingual Whisper: a name or a folder")
    parser.add_argument("--target", default="cpu", help="cpu (default) or ascend910b")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    processor = WhisperProcessor.from_pretrained(options.model)
    model = WhisperForConditionalGeneration.from_pretrained(options.model, dtype=torch.float32)
    program = npucc.compile(methods(model, processor.feature_extractor), target=options.target)
    program.save(options.folder / "model.npu")
    processor.tokenizer.backend_tokenizer.save(str(options.folder / "tokenizer.json"))


if __name__ == "__main__":
    main()
