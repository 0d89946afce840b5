"""The chat and the transcription give `generate()`'s tokens, on tiny random models."""

import itertools
import runpy
import subprocess
import sys
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import npucc

EXAMPLES = Path(__file__).parents[1] / "examples"


def script(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / name)))


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def chat_folder(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    npucc.compile(script("chat/build.py").methods(llama, 160)).save(folder / "model.npu")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_greedy_and_sampled_tokens(llama, chat_folder):
    program, generate = npucc.load(chat_folder / "model.npu"), script("chat/run.py").generate
    prompt = [5, 17, 80, 3, 3, 41, 9]

    def tokens(temperature, seed):
        program.reset()
        program.seed(seed)
        return list(itertools.islice(generate(program, prompt, temperature), 20))

    expected = llama.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=20, cache_implementation="dynamic"
    )
    assert tokens(0, 1) == expected[0, len(prompt) :].tolist()
    assert tokens(1, 1) == tokens(1, 1) != tokens(1, 2)


def test_the_chat_runs_without_torch_and_survives_a_full_cache(chat_folder):
    without_torch = (
        "import runpy, sys; sys.modules['torch'] = None; del sys.argv[0];"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    options = [EXAMPLES / "chat/run.py", chat_folder, "--temperature", "0", "--tokens", "30"]
    run = subprocess.run(
        [sys.executable, "-c", without_torch, *options],
        input=f"Hi\n{'long ' * 8}\n/new\nHi\n".encode(),
        capture_output=True,
        check=True,
    )
    half = len(run.stdout) // 2
    assert half > 10 and run.stdout[:half] == run.stdout[half:]
    assert b"try /new" in run.stderr and b"in a write to cached.key_cache_0" in run.stderr


def test_a_static_cache_that_is_no_buffer_says_what_to_try(llama):
    cache = transformers.StaticCache(config=llama.config, max_cache_len=16)
    cache.early_initialization(1, 2, 8, torch.float32, "cpu")
    with pytest.raises(npucc.errors.CompileError, match="not a buffer: pass that to register_buf"):
        npucc.compile(lambda x: llama(x, None, None, cache).logits, (torch.arange(5)[None],))


def test_the_transcription():
    torch.manual_seed(0)
    special = start, task, no_timestamps, end = 90, 93, 94, 89
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
        **{"vocab_size": 95, "d_model": 32, "max_source_positions": 50, "init_std": 0.3},
        **{"pad_token_id": end, "bos_token_id": end, "eos_token_id": end},
        max_target_positions=24,
        decoder_start_token_id=start,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=start,
        eos_token_id=end,
        pad_token_id=end,
        is_multilingual=True,
        lang_to_id={"<|en|>": 91, "<|de|>": 92},
        task_to_id={"transcribe": task},
        no_timestamps_token_id=no_timestamps,
        suppress_tokens=[*range(0, 20), *range(90, 95)],
        begin_suppress_tokens=[*range(20, 60), end],
    )
    features = transformers.WhisperFeatureExtractor(chunk_length=1)
    program = npucc.compile(script("transcribe/build.py").methods(model, features))
    transcribe, seen = script("transcribe/run.py").transcribe, []
    for loudness in (0.3, 0.001):
        samples = (torch.randn(16_000) * torch.linspace(0, loudness, 16_000)).numpy()
        inputs = features(samples, sampling_rate=16_000, return_tensors="pt").input_features
        expected = model.generate(inputs, task="transcribe", max_new_tokens=12)[0].tolist()
        assert transcribe(program, samples, special, 12) == expected not in seen
        seen.append(expected)


@pytest.mark.parametrize(("width", "rate", "channels"), [(1, 8_000, 1), (3, 44_100, 2)])
def test_wav_files_of_any_width_rate_and_channels(width, rate, channels, tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    integers = (tone(rate) * 2**31).astype("<i4").repeat(channels)
    data = integers.view(np.uint8).reshape(-1, 4)[:, 4 - width :] ^ np.uint8(128 * (width == 1))
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(data.tobytes())
    samples = script("transcribe/run.py").read_wav(tmp_path / "a.wav")
    np.testing.assert_allclose(samples, tone(16_000), atol=0.02)
