"""Transcribes WAV files with the model that build.py compiled, without torch.

Needs `pip install tokenizers`.
"""

import argparse
import wave
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import npucc

RATE, SECONDS = 16_000, 30
MOST_TOKENS = 444  # what the prompt leaves of the decoder's 448 positions
SPECIAL = ["<|startoftranscript|>", "<|transcribe|>", "<|notimestamps|>", "<|endoftext|>"]


def read_wav(path: Path) -> np.ndarray:
    """Integer samples of any width, rate and number of channels, as mono floats at `RATE`."""
    with wave.open(str(path)) as file:
        channels, width, rate, frames = file.getparams()[:4]
        data = np.frombuffer(file.readframes(frames), np.uint8)
    data = data[: len(data) - len(data) % (channels * width)].reshape(-1, channels, width)
    data = data ^ 128 if width == 1 else data  # only these are unsigned
    samples = np.pad(data, [(0, 0), (0, 0), (4 - width, 0)]).view("<i4").mean((1, 2)) / 2**31
    if rate != RATE and (count := len(samples) * RATE // rate):
        samples = np.fft.irfft(np.fft.rfft(samples), count) * (count / len(samples))
    return samples.astype(np.float32)


def transcribe(
    program: npucc.Program, samples: np.ndarray, special: Sequence[int], most_tokens: int
) -> list[int]:
    """The tokens of one window of audio. `special` has the numbers of `SPECIAL`."""
    start, task, no_timestamps, end = special
    program["encode"](samples)
    (language,) = program["decode"](np.array([start]))
    unread, tokens = np.array([language, task, no_timestamps]), []
    while len(tokens) < most_tokens and (unread := program["decode"](unread))[0] != end:
        tokens.append(int(unread[0]))
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="from build.py")
    parser.add_argument("audio", type=Path, nargs="+", help="WAV files of integer samples")
    options = parser.parse_args()
    program = npucc.load(options.folder / "model.npu")
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    special, window = list(map(tokenizer.token_to_id, SPECIAL)), RATE * SECONDS
    for path in options.audio:
        try:
            samples = read_wav(path)
        except (OSError, EOFError, wave.Error) as error:
            parser.error(f"cannot read {path} as a WAV file of integer samples: {error}")
        for start in range(0, len(samples), window):
            piece = samples[start : start + window]
            piece = np.pad(piece, (0, window - len(piece)))
            tokens = transcribe(program, piece, special, MOST_TOKENS)
            print(tokenizer.decode(tokens).strip(), flush=True)


if __name__ == "__main__":
    main()
