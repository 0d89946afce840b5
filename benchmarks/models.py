"""Races whole pretrained models: npucc, its artifacts, eager, Inductor and ONNX Runtime.

`python -m benchmarks.models [name ...]`. The weights are downloaded on first use.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers

import npucc
from benchmarks.timing import Call, keep_freed_memory, race, seconds

Inputs = tuple[torch.Tensor, ...]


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


def eager(model: FirstOutput, inputs: Inputs, stem: Path) -> Call:
    return lambda: model(*inputs)


def inductor(model: FirstOutput, inputs: Inputs, stem: Path) -> Call:
    compiled = torch.compile(model, fullgraph=True, dynamic=False)
    return lambda: compiled(*inputs)


def torch_compile(model: FirstOutput, inputs: Inputs, stem: Path) -> Call:
    options = {"fallback": False}
    compiled = torch.compile(model, backend="npucc", fullgraph=True, dynamic=False, options=options)
    return lambda: compiled(*inputs)


def onnx_runtime(model: FirstOutput, inputs: Inputs, stem: Path) -> Call:
    path, options = stem.with_suffix(".onnx"), onnxruntime.SessionOptions()
    torch.onnx.export(model, inputs, path, dynamo=True, verbose=False)
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin on after a call would take cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), inputs)}
    return lambda: session.run(None, feed)[0]


def artifact(model: FirstOutput, inputs: Inputs, stem: Path) -> Call:
    npucc.compile(model, inputs).save(stem.with_suffix(".npu"))
    program, arrays = npucc.load(stem.with_suffix(".npu")), [each.numpy() for each in inputs]
    return lambda: program(*arrays)


CONTENDERS = {
    each.__name__: each for each in (eager, inductor, torch_compile, onnx_runtime, artifact)
}


def measure(name: str, contenders: Sequence[str]) -> tuple[dict[str, float], dict[str, float]]:
    """Seconds for a call and for the first call, by contender. Each must match eager."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    model, inputs = (MODELS | MORE_MODELS)[name]()
    with tempfile.TemporaryDirectory() as folder:
        calls = {each: CONTENDERS[each](model, inputs, Path(folder, name)) for each in contenders}
        first = {each: seconds(call) for each, call in calls.items()}
        expected = model(*inputs)
        for call in calls.values():
            torch.testing.assert_close(torch.as_tensor(call()), expected, rtol=2e-3, atol=2e-3)
        return race(calls, rounds=3), first


def summarize(title: str, results: Sequence[dict[str, float]], ours: str, *peers: str) -> None:
    if {ours, *peers} <= results[0].keys():
        ratios = [min(each[peer] for peer in peers) / each[ours] for each in results]
        print(f"{title}: {statistics.geometric_mean(ratios):.2f}x, at worst {min(ratios):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*MODELS, *MORE_MODELS]
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {', '.join(known)}")
    parser.add_argument("--without", nargs="*", default=[], choices=list(CONTENDERS))
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no model called {min(unknown)!r}")
    contenders = [each for each in CONTENDERS if each not in options.without]

    keep_freed_memory()
    transformers.logging.disable_progress_bar()
    print(f"{'milliseconds':14}" + "".join(f"{each:>15}" for each in contenders))
    calls, firsts = [], []
    with tempfile.TemporaryDirectory() as empty_cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
        for name in options.names:
            times, first = measure(name, contenders)
            print(f"{name:14}" + "".join(f"{x * 1e3:15.1f}" for x in times.values()), flush=True)
            calls.append(times)
            firsts.append(first)
    summarize("torch.compile against eager and Inductor", calls, "torch_compile", "eager", "inductor")
    summarize("artifacts against ONNX Runtime", calls, "artifact", "onnx_runtime")
    summarize("compile speed against Inductor", firsts, "torch_compile", "inductor")


if __name__ == "__main__":
    main()
