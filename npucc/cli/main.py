"""Compile PyTorch models ahead of time, and run, check, inspect and profile the artifacts."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import npucc
from npucc.cli import commands
from npucc.tools.tables import printable

_ERROR = 2
_EPILOG = """\
exit status: 0 on success, 1 if `check` finds a difference, 2 on any error.
Set NPUCC_TRACEBACK=1 to see where an error came from."""
_INPUTS = (
    ".npz, .npy or .safetensors files, whose arrays are matched to the inputs by name, "
    "or else in the order of the files and of numbered names"
)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        status = options.command(options)
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `npucc inspect model.npu | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if os.environ.get("NPUCC_TRACEBACK"):
            raise
        print(f"npucc: error: {printable(_one_line(error))}", file=sys.stderr)
        return _ERROR


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ModuleNotFoundError):
        return f"this command needs {error.name}, which is not installed"
    text = " ".join(line.strip() for line in str(error).splitlines() if line.strip())
    return text if isinstance(error, npucc.NpuccError) else f"{type(error).__name__}: {text}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("npucc", description=__doc__, epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"npucc {npucc.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, function: Callable[..., int | None]) -> argparse.ArgumentParser:
        summary = function.__doc__
        command = subparsers.add_parser(name, help=summary, description=summary, epilog=_EPILOG)
        command.set_defaults(command=function)
        if name != "compile":
            command.add_argument("artifact", type=Path, help="a file from `npucc compile`")
            command.add_argument(
                "--method", help="which of the program's methods, if it has several"
            )
        if name in ("run", "check", "profile"):
            text = "'npu' runs an Ascend artifact on a card rather than on the simulator"
            command.add_argument("--device", help=text)
        return command

    command = add("compile", commands.compile_model)
    text = "a .pt2 file from torch.export.save, or one for each method"
    command.add_argument("models", type=Path, nargs="+", metavar="model", help=text)
    text = "the name of the method, once for each model (default: the names of several files)"
    command.add_argument("--method", action="append", help=text)
    command.add_argument("-o", "--output", type=Path, help="default: the model's name with .npu")
    command.add_argument("--target", default="cpu", help="cpu (default) or ascend910b")
    command.add_argument("--cpu", help="build for this CPU, such as x86-64-v3 (default: this one)")
    text = "bf16, f16, int8 or int4, for weights and products (default: the model's own)"
    command.add_argument("--precision", help=text)
    text = (
        "for int8 and int4: .npz, .npy or .safetensors files, each with the arguments of a typical "
        "call. With several models, give it once for each; the list may be empty"
    )
    command.add_argument(
        "--calibration", type=Path, nargs="*", action="append", metavar="FILE", help=text
    )
    text = "a module that --precision leaves as it is; repeat it for more"
    command.add_argument("--keep-float32", action="append", default=[], metavar="MODULE", help=text)

    command = add("run", commands.run)
    command.add_argument("inputs", type=Path, nargs="*", help=_INPUTS)
    text = "a .npz, .npy or .safetensors file (default: print the results)"
    command.add_argument("-o", "--output", type=Path, help=text)

    command = add("check", commands.check)
    command.add_argument("model", type=Path, help="the .pt2 file that it was compiled from")
    text = f"{_INPUTS} (default: the example in the .pt2 file)"
    command.add_argument("inputs", type=Path, nargs="*", help=text)
    text = "the relative error allowed (default: by dtype, 0.001 for float32)"
    command.add_argument("--tolerance", type=float, help=text)

    command = add("inspect", commands.inspect)
    command.add_argument("--json", action="store_true", help="print JSON")
    text = "write each Ascend kernel's HIVM to a .mlir file in this directory"
    command.add_argument("--hivm", type=Path, metavar="DIR", help=text)

    command = add("profile", commands.profile)
    command.add_argument("inputs", type=Path, nargs="*", help=f"{_INPUTS} (default: made up)")
    command.add_argument("--json", action="store_true", help="print JSON")
    text = "write a timeline of cores and pipes, for Perfetto"
    command.add_argument("--trace", type=Path, metavar="FILE", help=text)
    return parser
