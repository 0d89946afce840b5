"""One MiniLM artifact that embeds any number of sentences, of any length up to 512 tokens.

Needs `pip install ".[examples]"`, and downloads the model's weights (90 MB) on first use.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import npucc

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How do I make my neural network run faster?"
SENTENCES = [
    "Fusing operators into one kernel speeds up a model, because it moves less memory.",
    "The bread needs another ten minutes in the oven.",
    "Hello!",
    "After three days of rain the river rose over its banks, and the village road was closed.",
]


class Embedder(torch.nn.Module):
    """The mean of the tokens' vectors, scaled to unit length."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1)
        return F.normalize((tokens * mask).sum(1) / mask.sum(1))


def main() -> None:
    model, tokenizer = Embedder().eval(), AutoTokenizer.from_pretrained(NAME)

    def tokenize(sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
        tokens = tokenizer(sentences, padding=True, truncation=True, return_tensors="np")
        return tokens["input_ids"], tokens["attention_mask"]

    def embed(program: npucc.Program, sentences: list[str]) -> np.ndarray:
        arrays = tokenize(sentences)
        embeddings = program(*arrays)
        with torch.no_grad():
            expected = model(*map(torch.from_numpy, arrays)).numpy()
        np.testing.assert_allclose(embeddings, expected, atol=1e-5)
        error = np.abs(embeddings - expected).max()
        print(f"batch and length {arrays[0].shape}: within {error:.1e} of eager")
        return embeddings

    example = tuple(map(torch.from_numpy, tokenize(SENTENCES[:2])))
    axes = {0: Dim("batch", min=1, max=1024), 1: Dim("length", min=2, max=512)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "minilm.npu"
        npucc.compile(model, example, dynamic_shapes=(axes, axes)).save(path)
        program = npucc.load(path)
        question, sentences = embed(program, [QUESTION]), embed(program, SENTENCES)

    print(f"\n{QUESTION}")
    for similarity, sentence in sorted(zip(sentences @ question[0], SENTENCES), reverse=True):
        print(f"{similarity:6.2f}  {sentence}")


if __name__ == "__main__":
    main()
