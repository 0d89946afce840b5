"""What each subcommand does. Only `compile` and `check` import torch."""

import json
import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

import npucc
from npucc.cli import array_files
from npucc.cli.progress_bar import with_bar
from npucc.runtime.artifact import Artifact
from npucc.runtime.errors import InputError, OptionError
from npucc.runtime.files import atomic_write
from npucc.tools import inspection, profiling
from npucc.tools.call_memory import made_up_arguments
from npucc.tools.tables import byte_count, printable

_HIVM_FILE = "hivm.mlir"


def compile_model(options: Namespace) -> None:
    """Compile an exported model to an artifact."""
    output = options.output or options.model.with_suffix(".npu")
    _protect([options.model], output)
    exported = _exported_program(options.model)
    program = npucc.compile(exported, target=options.target, cpu=options.cpu, progress=with_bar)
    program.save(output)
    plan = program.plan
    weights = byte_count(sum(data.nbytes for data in program.artifact.constants.values()))
    print(f"{output}: {len(plan.kernels)} kernels for {plan.target}, {weights} of weights")


def run(options: Namespace) -> None:
    """Run an artifact on arrays from files."""
    if options.output:
        _protect([options.artifact, *options.inputs], options.output)
    program = npucc.load(options.artifact, options.device)
    write = array_files.writer(options.output) if options.output else _print_arrays
    arguments = array_files.read_arguments(program, options.inputs)
    write(array_files.named_results(program, arguments, program(**arguments)))


def check(options: Namespace) -> int:
    """Compare an artifact with eager torch, kernel by kernel."""
    program = npucc.load(options.artifact, options.device)
    exported = _exported_program(options.model)
    if options.inputs:
        args, kwargs = (), array_files.read_arguments(program, options.inputs)
    else:
        args, kwargs = exported.example_inputs or ((), made_up_arguments(program))
    report = npucc.check(
        program, exported, args, kwargs, tolerance=options.tolerance, progress=with_bar
    )
    print(report)
    return 0 if report.passed else 1


def inspect(options: Namespace) -> None:
    """List an artifact's kernels, with their torch ops, source lines and tiles."""
    artifact = Artifact.read(options.artifact, mapped=True)
    if options.hivm:
        if artifact.plan.machine or any(_HIVM_FILE not in x.files for x in artifact.plan.kernels):
            target = artifact.plan.target
            raise OptionError(f"{options.artifact} is for the {target} target, which has no HIVM")
        options.hivm.mkdir(parents=True, exist_ok=True)
        for kernel in artifact.plan.kernels:
            with atomic_write(options.hivm / f"{Path(kernel.name).name}.mlir") as file:
                file.write(kernel.files[_HIVM_FILE])
    print(_json(inspection.as_json(artifact)) if options.json else inspection.as_text(artifact))


def profile(options: Namespace) -> None:
    """Give each launch's time and memory traffic."""
    if options.trace:
        _protect([options.artifact, *options.inputs], options.trace)
    program = npucc.load(options.artifact, options.device)
    if options.inputs:
        arguments = array_files.read_arguments(program, options.inputs)
    else:
        arguments = made_up_arguments(program)
    result = profiling.profile(program, (), arguments, with_bar)
    if options.trace:
        with atomic_write(options.trace) as file:
            file.write(json.dumps(result.as_trace()).encode())
    print(_json(result.as_json()) if options.json else result)


def _exported_program(path: Path) -> Any:
    import torch

    logging.getLogger("torch.export").setLevel(logging.CRITICAL)  # it logs a traceback on failure
    with path.open("rb") as file:
        try:
            return torch.export.load(file)
        except Exception as error:
            raise InputError(f"cannot read {path} as a torch.export program: {error}") from error


def _protect(sources: list[Path], output: Path) -> None:
    if output.exists() and any(map(output.samefile, sources)):
        raise OptionError(f"{output} is also an input, and would be overwritten")


def _print_arrays(arrays: array_files.NamedArrays) -> None:
    for name, array in arrays.items():
        print(f"{printable(name)}: {array.dtype}{list(array.shape)}\n{array}")


def _json(value: Any) -> str:
    return json.dumps(value, indent=2)
