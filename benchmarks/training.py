"""Races whole training steps, and optimizers alone, against eager and Inductor."""

import argparse
import copy
import functools
import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from benchmarks import kernels
from benchmarks.timing import Call, keep_freed_memory, race, seconds

Work = tuple[torch.nn.Module, torch.Tensor, torch.Tensor]
"""A classifier with random weights, its inputs and their labels."""

BACKENDS = {"eager": None, "inductor": "inductor", "torch_compile": "npucc"}
_TOKENS = 8000
_ENCODER: dict[str, Any] = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}


def _on_images(model: torch.nn.Module) -> Work:
    return model, torch.randn(8, 3, 96, 96), torch.randint(2, (8,))


def _on_text(model: torch.nn.Module) -> Work:
    return model, torch.randint(_TOKENS, (4, 256)), torch.randint(_TOKENS, (4, 256))


def resnet18() -> Work:
    widths = [64, 128, 256, 512]
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=widths)
    return _on_images(transformers.ResNetForImageClassification(config))


def convnext() -> Work:
    config = transformers.ConvNextConfig(hidden_sizes=[48, 96, 192, 384], depths=[1, 1, 3, 1])
    return _on_images(transformers.ConvNextForImageClassification(config))


def vit() -> Work:
    config = transformers.ViTConfig(image_size=96, patch_size=8, intermediate_size=1024, **_ENCODER)
    return _on_images(transformers.ViTForImageClassification(config))


def llama() -> Work:
    config = transformers.LlamaConfig(
        vocab_size=_TOKENS, intermediate_size=704, use_cache=False, **_ENCODER
    )
    return _on_text(transformers.LlamaForCausalLM(config))


def bert_with_dropout() -> Work:
    config = transformers.BertConfig(vocab_size=_TOKENS, intermediate_size=1024, **_ENCODER)
    return _on_text(transformers.BertForMaskedLM(config))


MODELS = {build.__name__: build for build in (resnet18, convnext, vit, llama, bert_with_dropout)}


def trainer(work: Work, backend: str | None) -> tuple[Callable[[], list[torch.Tensor]], Call]:
    """A step of AdamW that returns the gradients, and the update alone. Eager's is fused."""
    model, inputs, labels = copy.deepcopy(work[0]).train(), *work[1:]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True if backend is None else None)
    compiled: Any = functools.partial(torch.compile, backend=backend, disable=backend is None)
    update = compiled(optimizer.step)

    @compiled
    def loss() -> torch.Tensor:
        return F.cross_entropy(model(inputs).logits.flatten(0, -2), labels.flatten())

    def step() -> list[torch.Tensor]:
        optimizer.zero_grad()
        loss().backward()
        update()
        return [each.grad for each in model.parameters() if each.grad is not None]

    return step, update


def _first_step(step: Callable[[], list[torch.Tensor]]) -> tuple[float, torch.Tensor]:
    """Its seconds and its gradients, with the same dropout for all."""
    gradients: list[torch.Tensor] = []
    torch.manual_seed(1)
    taken = seconds(lambda: gradients.extend(step()))
    return taken, torch.cat([each.flatten() for each in gradients])


def measure(work: Work) -> dict[str, dict[str, float]]:
    """Each contender's seconds for a step, for the update in it, and for the first step."""
    torch._dynamo.reset()
    steps, updates, firsts, gradients = {}, {}, {}, {}
    for name, backend in BACKENDS.items():
        steps[name], updates[name] = trainer(work, backend)
        firsts[name], gradients[name] = _first_step(steps[name])
    error = (gradients["torch_compile"] - gradients["eager"]).norm() / gradients["eager"].norm()
    assert error < 1e-2, f"the gradients are off by {error:.1e}"
    return {"step": race(steps, 3, 4), "update": race(updates, 3, 4), "first step": firsts}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    names = parser.parse_args().models
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"unknown models {unknown}")
    warnings.filterwarnings("ignore")
    logging.disable(logging.ERROR)
    keep_freed_memory()
    print(f"{'milliseconds':32}" + "".join(f"{name:>14}" for name in BACKENDS))
    results = {}
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
        for name in names:
            torch.manual_seed(0)
            results[name] = measure(MODELS[name]())
            for part, times in results[name].items():
                cells = "".join(f"{each * 1e3:14.1f}" for each in times.values())
                print(f"{name:20}{part:12}{cells}", flush=True)
    for part in ("step", "update"):
        print(f"{part}: ", end="")
        kernels.summarize({name: each[part] for name, each in results.items()}, "torch_compile")


if __name__ == "__main__":
    main()
