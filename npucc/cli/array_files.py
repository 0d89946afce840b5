"""Reads a program's arguments from files of arrays, and writes its results to one."""

import zipfile
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from npucc.cli.pairing import NamedArrays, in_order, paired_by_order
from npucc.method import Method
from npucc.runtime.arrays import numpy_dtype
from npucc.runtime.errors import InputError, OptionError
from npucc.runtime.files import accessing, atomic_write
from npucc.runtime.signature import Tree
from npucc.tools.call_memory import input_forms


def read_arguments(method: Method, paths: Sequence[Path]) -> dict[str, Any]:
    """Keyword arguments for `method`. Those that were compiled in need not be in the files."""
    parameters, forms = method.signature.parameters, input_forms(method)
    takes_bfloat16 = {form.name for form in forms if form.dtype == "bfloat16"}
    if takes_bfloat16:
        numpy_dtype("bfloat16")  # teaches NumPy, and so safetensors, the name
    wanted = [name for name, leaf in parameters.leaves() if leaf.kind != "constant"]
    found = [(path, _read(path)) for path in paths]
    arrays = {name: array for _, each in found for name, array in each.items()}
    names = [name for _, each in found for name in each]
    if any(names.count(name) != 1 for name in wanted):
        constants = {name for name, leaf in parameters.leaves() if leaf.kind == "constant"}
        unnamed = [
            (path, {name: array for name, array in each.items() if name not in constants})
            for path, each in found
        ]
        arrays |= paired_by_order(method, wanted, unnamed)

    def argument(name: str, leaf: Tree) -> Any:
        if leaf.kind == "constant":
            if name in arrays and arrays[name].size != 1:
                raise InputError(f"{name} was compiled in as {leaf.value!r}, but is an array")
            return arrays[name].item() if name in arrays else leaf.value
        if name in takes_bfloat16 and arrays[name].dtype.name == "float32":
            return arrays[name].astype(numpy_dtype("bfloat16"))  # NumPy's formats cannot hold it
        return arrays[name]

    return parameters.build(argument(*each) for each in parameters.leaves())


def read_samples(paths: Sequence[Path], inputs: Container[object]) -> Iterator[Any]:
    """One call's arguments from each file: by name if it names `inputs`, and else by order."""
    for arrays in map(_read, paths):
        names = [] if all(name in inputs for name in arrays) else in_order(arrays)
        yield tuple(arrays[name] for name in names) or arrays


def _read(path: Path) -> NamedArrays:
    with accessing(path), path.open("rb") as file:
        try:
            if path.suffix.lower() == ".safetensors":
                return safetensors.numpy.load_file(path)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {path.stem: loaded}
            return {name: loaded[name].view() for name in loaded}  # a stray member is no array
        except Exception as error:
            kinds = "a .npz, .npy or .safetensors file of numbers"
            raise InputError(f"cannot read {path} as {kinds} ({type(error).__name__})") from error


def named_results(method: Method, arguments: dict[str, Any], result: Any) -> NamedArrays:
    """The numbers in `result`, and then the new values of the inputs that the model mutates."""
    signature = method.signature
    named: NamedArrays = {}

    def add(name: str, array: np.ndarray) -> None:
        while name in named and named[name] is not array:
            name += "_"
        named[name] = array

    for (name, _), value in zip(signature.result_names(), signature.result.values(result)):
        if isinstance(value, np.ndarray | int | float):
            add(name, np.asarray(value))
    inputs, _ = signature.flatten((), arguments)
    for position, _ in signature.mutations:
        if position < len(inputs):
            name = method.plan.buffers[method.plan.inputs[position]].name
            add(name, inputs[position])
    return named


def writer(path: Path) -> Callable[[NamedArrays], None]:
    """Choose the format now, so that a bad name is refused before a long run."""
    formats = {".npz": _write_npz, ".npy": _write_npy, ".safetensors": _write_safetensors}
    if (write_to := formats.get(path.suffix.lower())) is None:
        raise OptionError(f"{path} must end in one of {', '.join(formats)}")

    def write(arrays: NamedArrays) -> None:
        with atomic_write(path) as file:
            write_to(file, {name: np.asarray(each, order="C") for name, each in arrays.items()})

    return write


def _write_npy(file: Any, arrays: NamedArrays) -> None:
    if len(arrays) != 1:
        raise OptionError(f"a .npy file holds one array, but the results are {list(arrays)}")
    (array,) = arrays.values()
    np.save(file, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)


def _write_npz(file: BinaryIO, arrays: NamedArrays) -> None:
    with zipfile.ZipFile(file, "w") as archive:  # np.savez has no room for an array named "file"
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, {name: array})


def _write_safetensors(file: BinaryIO, arrays: NamedArrays) -> None:
    file.write(safetensors.numpy.save(arrays))
