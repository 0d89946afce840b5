"""What each subcommand does. Only `compile` and `check` import torch."""

import itertools
import json
from argparse import Namespace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import npucc
from npucc import progress
from npucc.cli import array_files
from npucc.method import Method
from npucc.runtime.artifact import Artifact
from npucc.runtime.errors import OptionError
from npucc.runtime.files import atomic_write
from npucc.tools import inspection, profiling
from npucc.tools.call_memory import made_up_arguments
from npucc.tools.tables import byte_count, printable

_HIVM_FILE = "hivm.mlir"


def compile_model(options: Namespace) -> None:
    """Compile an exported model to an artifact, or several to one with a method for each."""
    from npucc.cli import exported_files

    paths = exported_files.by_method(options.models, options.method)
    if not options.output and len(paths) > 1:
        raise OptionError("several models become one artifact: name it with -o")
    output = options.output or options.models[0].with_suffix(".npu")
    samples = options.calibration or []
    if samples and len(samples) != len(paths):
        raise OptionError("give --calibration once for each model, with all of its files")
    _protect([*options.models, *itertools.chain(*samples)], output)
    with progress.working("reading"):
        program = exported_files.compiled(
            paths,
            dict(zip(paths, samples)),
            target=options.target,
            cpu=options.cpu,
            precision=options.precision,
            keep_float32=options.keep_float32,
        )
    program.save(output)
    plans = [plan for name in program for plan in program[name].plans]
    kernels = {tuple(kernel.files.values()) for plan in plans for kernel in plan.kernels}
    weights = byte_count(program.artifact.weight_bytes)
    print(f"{output}: {len(kernels)} kernels for {plans[0].target}, {weights} of weights")


def run(options: Namespace) -> None:
    """Run an artifact on arrays from files."""
    if options.output:
        _protect([options.artifact, *options.inputs], options.output)
    method = _method(options)
    write = array_files.writer(options.output) if options.output else _print_arrays
    arguments = array_files.read_arguments(method, options.inputs)
    write(array_files.named_results(method, arguments, method(**arguments)))


def check(options: Namespace) -> int:
    """Compare an artifact with eager torch, kernel by kernel."""
    from npucc.cli import exported_files

    method = _method(options)
    exported = exported_files.read(options.model)
    if options.inputs:
        args, kwargs = (), array_files.read_arguments(method, options.inputs)
    else:
        args, kwargs = exported.example_inputs or ((), made_up_arguments(method))
    report = npucc.check(method, exported, args, kwargs, tolerance=options.tolerance)
    print(report)
    return 0 if report.passed else 1


def inspect(options: Namespace) -> None:
    """List an artifact's kernels, with their torch ops, source lines and tiles."""
    artifact = Artifact.read(options.artifact, mapped=True)
    if options.hivm:
        _write_hivm(artifact, options)
    if options.json:
        print(_json(inspection.as_json(artifact, options.method)))
    else:
        print(inspection.as_text(artifact, options.method))


def profile(options: Namespace) -> None:
    """Give each launch's time and memory traffic."""
    if options.trace:
        _protect([options.artifact, *options.inputs], options.trace)
    method = _method(options)
    if options.inputs:
        arguments = array_files.read_arguments(method, options.inputs)
    else:
        arguments = made_up_arguments(method)
    result = profiling.profile(method, (), arguments)
    if options.trace:
        with atomic_write(options.trace) as file:
            file.write(json.dumps(result.as_trace()).encode())
    print(_json(result.as_json()) if options.json else result)


def _method(options: Namespace) -> Method:
    return npucc.load(options.artifact, options.device).method(options.method)


def _write_hivm(artifact: Artifact, options: Namespace) -> None:
    """Kernels are numbered within a plan, so all but a lone method's general plan get folders."""
    for method in inspection.chosen_methods(artifact, options.method):
        for number, plan in enumerate(method.plans, start=1):
            if plan.machine or any(_HIVM_FILE not in each.files for each in plan.kernels):
                target = plan.target
                raise OptionError(
                    f"{options.artifact} is for the {target} target, which has no HIVM"
                )
            folder = options.hivm
            if options.method is None and len(artifact.methods) > 1:
                folder /= f"method-{quote(method.name, safe='')}"
            if number < len(method.plans):
                folder /= f"plan-{number}"
            folder.mkdir(parents=True, exist_ok=True)
            for kernel in plan.kernels:
                with atomic_write(folder / f"{Path(kernel.name).name}.mlir") as file:
                    file.write(kernel.files[_HIVM_FILE])


def _protect(sources: list[Path], output: Path) -> None:
    if output.exists() and any(map(output.samefile, sources)):
        raise OptionError(f"{output} is also an input, and would be overwritten")


def _print_arrays(arrays: array_files.NamedArrays) -> None:
    for name, array in arrays.items():
        print(f"{printable(name)}: {array.dtype}{list(array.shape)}\n{array}")


def _json(value: Any) -> str:
    return json.dumps(value, indent=2)
