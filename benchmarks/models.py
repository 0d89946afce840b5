"""Races whole models: npucc under torch.compile and ahead of time, and its peers.

`python -m benchmarks.models [name ...]`. The weights are downloaded on first use.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import transformers

from benchmarks import contenders
from benchmarks.contenders import Inputs
from benchmarks.kernels import PEERS, measure, summarize
from benchmarks.random_cases import Case
from benchmarks.timing import keep_freed_memory


class FirstOutput(torch.nn.Module):
    """A Hugging Face model as a function of tensors that returns one tensor."""

    def __init__(self, kind: str, name: str, *inputs: str, **options: Any) -> None:
        super().__init__()
        self.model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
        self.inputs, self.options = inputs, options
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.inputs, tensors)), **self.options)[0]


def vision(kind: str, name: str) -> tuple[FirstOutput, Inputs]:
    return FirstOutput(kind, name, "pixel_values"), (torch.randn(1, 3, 224, 224),)


def language(name: str) -> tuple[FirstOutput, Inputs]:
    model = FirstOutput("AutoModelForCausalLM", name, "input_ids", use_cache=False)
    return model, (torch.randint(1000, 20000, (1, 128)),)


def sentences(name: str) -> tuple[FirstOutput, Inputs]:
    mask = (torch.arange(128) < torch.tensor([[128], [90], [41], [7]])).long()
    model = FirstOutput("AutoModel", name, "input_ids", "attention_mask")
    return model, (torch.randint(1000, 20000, mask.shape), mask)


def speech(name: str) -> tuple[FirstOutput, Inputs]:
    return FirstOutput("AutoModelForCTC", name, "input_values"), (torch.randn(1, 32000),)


MODELS: dict[str, Callable[[], tuple[FirstOutput, Inputs]]] = {
    "resnet50": lambda: vision("AutoModelForImageClassification", "microsoft/resnet-50"),
    "minilm": lambda: sentences("sentence-transformers/all-MiniLM-L6-v2"),
    "distilgpt2": lambda: language("distilbert/distilgpt2"),
    "dinov2": lambda: vision("AutoModel", "facebook/dinov2-small"),
    "wav2vec2": lambda: speech("facebook/wav2vec2-base-960h"),
}
MORE_MODELS: dict[str, Callable[[], tuple[FirstOutput, Inputs]]] = {
    "vit": lambda: vision("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "smollm2": lambda: language("HuggingFaceTB/SmolLM2-135M-Instruct"),
}


RACERS = {
    each.__name__: each
    for each in (
        contenders.eager,
        contenders.inductor,
        contenders.torch_compile,
        contenders.onnx_runtime,
        contenders.program,
    )
}


def cases(names: Iterable[str]) -> Iterator[Case]:
    for name in names:
        torch.manual_seed(0)
        yield name, *(MODELS | MORE_MODELS)[name]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*MODELS, *MORE_MODELS]
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {', '.join(known)}")
    parser.add_argument("--without", nargs="*", default=[], choices=["inductor", "onnx_runtime"])
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no model called {min(unknown)!r}")
    racers = [each for name, each in RACERS.items() if name not in options.without]

    keep_freed_memory()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as empty_cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
        times, firsts = measure(cases(options.names), racers, rounds=3)
    summarize(times, "torch_compile", [peer for peer in PEERS if peer not in options.without])
    summarize(times, "program", ["onnx_runtime"])
    print("The first call, which compiles:")
    summarize(firsts, "torch_compile", ["inductor"])


if __name__ == "__main__":
    main()
