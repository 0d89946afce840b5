"""Compiles SmolLM2-135M-Instruct into a folder, for run.py. See docs/language-models.md.

Needs `pip install ".[examples]"`, and downloads the model's weights (270 MB) on first use.
"""

import argparse
from pathlib import Path

import torch
from torch.export import Dim, ExportedProgram, export
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import npucc

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANDIDATES = 40


class Read(torch.nn.Module):
    """Appends tokens to the conversation, and gives the logits of the next one."""

    def __init__(self, model: PreTrainedModel, capacity: int) -> None:
        super().__init__()
        model.generation_config.update(use_cache=True, cache_implementation="static")
        self.cached = TorchExportableModuleWithStaticCache(model, 1, capacity)
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.cached(input_ids=tokens[None], cache_position=self.length)
        self.length.add_(tokens.shape[0])
        return logits[0, -1].float()


class Sample(torch.nn.Module):
    """Draws one of the likeliest tokens. A temperature of 0 takes the very likeliest."""

    def forward(self, logits: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
        scores, tokens = logits.topk(CANDIDATES)
        chances = (scores / temperature.clamp(min=1e-6)).softmax(0)
        return tokens[torch.multinomial(chances, 1) * (temperature > 0)]


@torch.no_grad()
def methods(model: PreTrainedModel, capacity: int) -> dict[str, ExportedProgram]:
    """`capacity` is the number of tokens that a conversation can have."""
    tokens = torch.ones(min(16, capacity - 1), dtype=torch.int64)
    shapes = ({0: Dim("count", min=1, max=capacity - 1)},)
    return {
        "read": export(Read(model, capacity), (tokens,), dynamic_shapes=shapes),
        "sample": export(Sample(), (torch.zeros(model.config.vocab_size), torch.tensor(1.0))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets model.npu and tokenizer.json")
    parser.add_argument("--model", default=NAME, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--capacity", type=int, default=2048, help="of a conversation, in tokens")
    parser.add_argument("--target", default="cpu", help="cpu (default) or ascend910b")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(options.model).backend_tokenizer
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    program = npucc.compile(methods(model, options.capacity), target=options.target)
    program.save(options.folder / "model.npu")
    tokenizer.save(str(options.folder / "tokenizer.json"))


if __name__ == "__main__":
    main()
