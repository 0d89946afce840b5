"""Loads and runs one model file, without torch, and prints what that cost as JSON."""

import json
import sys
import time
from pathlib import Path

import numpy as np


def peak_mebibytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def main(model: str, inputs: str) -> None:
    arrays, start = list(np.load(inputs).values()), time.perf_counter()
    if model.endswith(".npu"):
        from npucc import load

        imported = time.perf_counter()
        program = load(model)
        loaded = time.perf_counter()
        program(*arrays)
    else:
        from onnxruntime import InferenceSession

        imported = time.perf_counter()
        session = InferenceSession(model)
        loaded = time.perf_counter()
        session.run(None, {each.name: array for each, array in zip(session.get_inputs(), arrays)})
    times = {"import ms": 1e3 * (imported - start), "load ms": 1e3 * (loaded - imported)}
    print(json.dumps({**times, "peak MiB": peak_mebibytes()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
