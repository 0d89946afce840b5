"""Races whole models' artifacts against ONNX Runtime and OpenVINO, in time and in error.

`python -m benchmarks.runtimes [--precision f32 bf16 int8] [name ...]`. The error is from float32
eager, on inputs that calibration has not seen. The weights are downloaded on first use.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import openvino
import torch
import transformers
from onnxruntime import quantization

import npucc
from benchmarks.contenders import Inputs
from benchmarks.models import MODELS, MORE_MODELS
from benchmarks.samples import CALIBRATION_SAMPLES, sample
from benchmarks.timing import race

Feed = dict[str, np.ndarray]
Runner = Callable[[Feed], Any]

PRECISIONS = "f32", "bf16", "int8"
_TESTS, _MANY_CONVOLUTIONS, _SPINNING_SECONDS = 4, 10, 0.3


def feed(args: Inputs) -> Feed:
    return {f"x{number}": each.contiguous().numpy() for number, each in enumerate(args)}


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[Inputs]) -> None:
        self._left = map(feed, samples)

    def get_next(self) -> Feed | None:
        return next(self._left, None)


def quantized(path: Path, calibration: Sequence[Inputs]) -> Path:
    """As ONNX Runtime advises: with fixed scales for convolutions, and otherwise dynamic ones."""
    model, small = onnx.load(path), path.with_name("int8.onnx")
    del model.graph.value_info[:]
    if sum(node.op_type == "Conv" for node in model.graph.node) < _MANY_CONVOLUTIONS:
        quantization.quantize_dynamic(model, small, ["MatMul", "Gemm"], per_channel=True)
    else:
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(model, small, Feeds(calibration), **options)
    return small


def onnx_runtime(path: Path) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(path, options)
    return lambda inputs: session.run(None, inputs)[0]


def open_vino(path: Path, precision: str) -> Runner:
    core = openvino.Core()
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" and has_bf16 else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def report(name: str, precisions: Sequence[str], folder: Path) -> dict[str, float]:
    """Prints a row for each precision, and returns each one's speed-up over the faster peer."""
    torch.manual_seed(0)
    model, args = (MODELS | MORE_MODELS)[name]()
    calibration = [sample(model, args) for _ in range(CALIBRATION_SAMPLES)]
    tests = [sample(model, args) for _ in range(_TESTS)]
    expected, exported = np.stack([model(*each) for each in tests]), folder / "f32.onnx"
    torch.onnx.export(model, args, input_names=list(feed(args)), verbose=False).save(exported)
    speedups = {}
    for precision in precisions:
        path = quantized(exported, calibration) if precision == "int8" else exported
        options: dict[str, Any] = {} if precision == "f32" else {"precision": precision}
        options |= {"calibration": calibration} if precision == "int8" else {}
        program = npucc.compile(model, args, **options)
        runners: dict[str, Runner] = {
            "onnx_runtime": onnx_runtime(path),
            "open_vino": open_vino(path, precision),
            "npucc": lambda inputs, program=program: program(*inputs.values()),
        }
        calls = {who: partial(run, feed(tests[0])) for who, run in runners.items()}
        times, cells = race(calls, 3, before=partial(time.sleep, _SPINNING_SECONDS)), []
        for who, run in runners.items():
            got = np.stack([np.array(run(feed(each)), np.float32) for each in tests])
            error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
            cells.append(f"{times[who] * 1e3:.1f} ({error:.1%})")
        ours = times.pop("npucc")
        speedups[precision] = min(times.values()) / ours
        print(
            f"| {name} | {precision} | {' | '.join(cells)} | {speedups[precision]:.2f}x |",
            flush=True,
        )
    return speedups


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*MODELS, *MORE_MODELS]
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {', '.join(known)}")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no model called {min(unknown)!r}")
    warnings.filterwarnings("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    print("| ms (error) | precision | ONNX Runtime | OpenVINO | npucc | speed-up |")
    results = []
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            results.append(report(name, options.precision, Path(folder)))
    for precision in options.precision:
        ratios = [each[precision] for each in results]
        print(f"{precision}: {statistics.geometric_mean(ratios):.2f}x, at worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
