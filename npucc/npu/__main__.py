"""`python -m npucc.npu script.py [args]` runs a torch_npu script unchanged."""

import argparse
import importlib
import runpy
import sys
import unittest
from pathlib import Path

# On the path only for the script and the processes that it spawns.
STAND_IN = Path(__file__).parent / "stand_in"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m npucc.npu",
        description="Run a script with `torch_npu` and `torchair` resolving to npucc's stand-ins. "
        "NPUCC_TARGET names the target: cpu (the default) or ascend910b.",
    )
    parser.add_argument(
        "--run-skipped", action="store_true", help="also run tests marked with @unittest.skip"
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"there is no file {options.script}")
    if options.run_skipped:
        unittest.skip = lambda reason: reason if callable(reason) else lambda test: test
    sys.argv = [str(options.script), *options.args]
    sys.path[:1] = [str(STAND_IN), str(options.script.resolve().parent)]
    importlib.import_module("torch_npu")  # as torch itself does where it is installed
    runpy.run_path(str(options.script), run_name="__main__")


if __name__ == "__main__":
    main()
