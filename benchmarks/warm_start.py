"""Seconds to a fresh process's first result, with an empty compile cache and with a warm one.

`python -m benchmarks.warm_start [model ...]`. The weights are downloaded on first use.
"""

import argparse
import os
import subprocess
import sys
import tempfile

import torch

import npucc
from benchmarks.models import MODELS
from benchmarks.timing import seconds

WARM_PROCESSES = 3
WAYS = {
    "inductor": lambda model, args: torch.compile(model),
    "torch_compile": lambda model, args: torch.compile(model, backend="npucc"),
    "program": lambda model, args: npucc.compile(model, args),
}


@torch.no_grad()
def first_result(name: str, way: str, folder: str) -> float:
    os.environ["NPUCC_CACHE"] = folder
    model, args = MODELS[name]()
    return seconds(lambda: WAYS[way](model, args)(*args))


def report(name: str, way: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.warm_start", name, "--once", way, folder]
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder}
        cold, *warm = (
            float(subprocess.check_output(command, env=environment))
            for _ in range(1 + WARM_PROCESSES)
        )
    print(f"{name:14}{way:16}{cold:8.1f}{min(warm):8.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    parser.add_argument("--once", nargs=2, metavar=("WAY", "FOLDER"), help="time this process")
    options = parser.parse_args()
    if options.once:
        print(first_result(options.names[0], *options.once))
        return
    print(f"{'seconds':30}{'empty':>8}{'warm':>8}")
    for name in options.names:
        for way in WAYS:
            report(name, way)


if __name__ == "__main__":
    main()
