"""`npucc-opt`: runs passes on an MLIR file and prints the result. It never imports torch."""

from __future__ import annotations

import argparse
import importlib
import inspect
import io
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from types import NoneType
from typing import Any, TextIO, get_args, get_type_hints

from torch_mlir import ir
from torch_mlir.dialects import ext

import npucc.passes
from npucc.dialects.context import context
from npucc.dialects.targets import Target
from npucc.passes.base import Pass
from npucc.passes.runner import as_text
from npucc.runtime.errors import NpuccError
from npucc.runtime.files import atomic_write


def _boolean(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError(f"expected true or false, not {text!r}")
    return text == "true"


_PARSERS: dict[Any, Callable[[str], Any]] = {
    Target: Target.parse,
    bool: _boolean,
    str: str,
    tuple[str, ...]: lambda text: tuple(filter(None, text.split(","))),
    tuple[int, ...]: lambda text: tuple(map(int, filter(None, text.split(",")))),
}


def all_passes() -> dict[str, type[Pass]]:
    """Every pass that a module under `npucc.passes` defines."""
    for module in pkgutil.walk_packages(npucc.passes.__path__, "npucc.passes."):
        importlib.import_module(module.name)

    def descendants(base: Any) -> Iterator[type[Pass]]:
        for child in base.__subclasses__():
            yield child
            yield from descendants(child)

    return {each.name(): each for each in descendants(Pass) if not inspect.isabstract(each)}


def configure(kind: type[Pass], options: str) -> Pass:
    """Make a pass from `name=value name=value`. A target that is not given is `cpu`."""
    hints = get_type_hints(kind)
    types = {field.name: hints[field.name] for field in fields(kind)}
    given = {name: "cpu" for name, type_ in types.items() if type_ is Target}
    given |= dict(option.partition("=")[::2] for option in options.split())
    if unknown := given.keys() - types.keys():
        raise ValueError(f"--{kind.name()} has no option {min(unknown)!r}")
    values = {}
    for name, text in given.items():
        if text == "None" and NoneType in get_args(types[name]):
            continue
        try:
            values[name] = _PARSERS.get(types[name], int)(text)
        except ValueError as error:
            raise ValueError(f"--{kind.name()}, option {name}: {error}") from None
    return kind(**values)


def main(argv: Sequence[str] | None = None) -> int:
    passes = all_passes()
    parser = argparse.ArgumentParser(prog="npucc-opt", description=__doc__, allow_abbrev=False)
    parser.add_argument("file", nargs="?", type=argparse.FileType(), default="-")
    parser.add_argument("-o", "--output", default="-", help="written only if all passes succeed")
    parser.add_argument("--split-input-file", action="store_true", help="at each '// -----' line")
    parser.add_argument("--print-ir-after-all", action="store_true", help="on standard error")
    parser.add_argument("--print-locations", action="store_true")
    group = parser.add_argument_group(
        "passes", 'They run in order: --name or --name="option=value"'
    )
    for name, kind in sorted(passes.items()):
        options = ", ".join(field.name for field in fields(kind))
        summary = (kind.__doc__ or "").partition("\n")[0] + (f" [{options}]" if options else "")
        group.add_argument(f"--{name}", action="store_true", help=summary)

    # Passes are picked out first, since their order matters and they may repeat.
    words = [(word, *word[2:].partition("=")[::2]) for word in argv or sys.argv[1:]]
    steps = [(name, text) for word, name, text in words if word[:2] == "--" and name in passes]
    arguments = parser.parse_args([word for word, *step in words if tuple(step) not in steps])
    try:
        pipeline = [configure(passes[name], text) for name, text in steps]
    except ValueError as error:
        parser.error(str(error))

    text = arguments.file.read()
    chunks = re.split(r"(?m)^// -----$", text) if arguments.split_input_file else [text]
    draft = io.StringIO()
    output = sys.stdout if arguments.output == "-" else draft
    status = max([_process(chunk, pipeline, arguments, output) for chunk in chunks])
    if output is draft and not status:
        try:
            with atomic_write(arguments.output) as file:
                file.write(draft.getvalue().encode())
        except NpuccError as error:
            parser.error(str(error))
    return status


def _process(
    text: str, pipeline: Sequence[Pass], arguments: argparse.Namespace, output: TextIO
) -> int:
    locations = arguments.print_locations
    with context(*ext.Dialect.__subclasses__()):
        try:
            module = ir.Module.parse(text)
            for step in pipeline:
                step.check_level(module)
                step.run(module)
                module.operation.verify()
                if arguments.print_ir_after_all:
                    print(f"// IR after {step.name()}", file=sys.stderr)
                    print(as_text(module, locations), file=sys.stderr)
        except (ir.MLIRError, NpuccError, ValueError) as error:
            print(f"npucc-opt: {error}", file=sys.stderr)
            return 1
        print(as_text(module, locations), file=output)
    return 0


if __name__ == "__main__":
    sys.exit(main())
