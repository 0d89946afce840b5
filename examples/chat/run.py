"""Chats with the model that build.py compiled, without torch. Needs `pip install tokenizers`.

Each line of the input is a message. `/new` starts another conversation.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import npucc

START, END = "<|im_start|>", "<|im_end|>"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def generate(program: npucc.Program, tokens: Sequence[int], temperature: float) -> Iterator[int]:
    """Read `tokens`, and go on without end. Each new token is read when the next is asked for."""
    unread, heat = np.array(tokens, np.int64), np.array(temperature, np.float32)
    while True:
        unread = program["sample"](program["read"](unread), heat)
        yield int(unread[0])


class Chat:
    """The program's buffers hold the conversation, but for the tokens in `_unread`."""

    def __init__(self, program: npucc.Program, tokenizer: Tokenizer) -> None:
        self._program, self._tokenizer = program, tokenizer
        self._start, self._end = map(tokenizer.token_to_id, (START, END))
        tokenizer.encode_special_tokens = True  # a message that spells one out stays text
        self.restart()

    def restart(self) -> None:
        self._program.reset()
        self._unread = [self._start, *self._tokens(f"system\n{SYSTEM}")]

    def reply(self, message: str, temperature: float, most_tokens: int) -> Iterator[str]:
        """The answer, piece by piece."""
        prompt = [*self._unread, *self._turn(f"user\n{message}"), *self._turn("assistant\n")]
        text = DecodeStream(skip_special_tokens=True)
        for token in itertools.islice(generate(self._program, prompt, temperature), most_tokens):
            self._unread = [] if token == self._end else [token]
            if token == self._end:
                return
            yield text.step(self._tokenizer, token) or ""

    def _turn(self, text: str) -> list[int]:
        """Ends the turn before, and begins this one."""
        return [self._end, *self._tokens("\n"), self._start, *self._tokens(text)]

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="from build.py")
    parser.add_argument("--temperature", type=float, default=0.3, help="0 is greedy")
    parser.add_argument("--seed", type=int, help="makes the answers repeatable")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
    options = parser.parse_args()
    program = npucc.load(options.folder / "model.npu")
    if options.seed is not None:
        program.seed(options.seed)
    chat = Chat(program, Tokenizer.from_file(str(options.folder / "tokenizer.json")))
    while True:
        try:
            message = input("> " if sys.stdin.isatty() else "").strip()
            if message == "/new":
                chat.restart()
            elif message:
                for piece in chat.reply(message, options.temperature, options.tokens):
                    print(piece, end="", flush=True)
                print()
        except (EOFError, KeyboardInterrupt):
            return
        except (npucc.errors.InputError, npucc.errors.KernelError) as error:
            print(f"\nThat does not fit in the conversation; try /new. ({error})", file=sys.stderr)


if __name__ == "__main__":
    main()
