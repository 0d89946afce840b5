"""Runs HIVM on this machine through Huawei's own conversion of it to upstream MLIR.

That conversion has no rule for copy, vcast, vcmp or vgather, and it leaves a mask as it is under
vnot, so these are spelled here as loops first. The rest, with all the addressing, is theirs to
interpret. Scans are left out: it accumulates along the dims after the one that is named.
"""

import ctypes
import re
from types import SimpleNamespace

import numpy as np
import vendor
from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine
from torch_mlir.passmanager import PassManager
from torch_mlir.runtime import get_ranked_memref_descriptor

from npucc.runtime.ascend.status import new_status, raise_on_failure
from npucc.runtime.simulator.executor import Simulator

_CONVERSION = (
    "--execution-engine-convert-hivm-to-upstream",
    "--execution-engine-convert-hfusion-to-upstream",
    "--one-shot-bufferize",
    "--canonicalize",
    "--convert-linalg-to-loops",
)
_TO_LLVM = (
    "builtin.module(convert-linalg-to-loops,expand-strided-metadata,lower-affine,arith-expand,"
    "convert-scf-to-cf,convert-math-to-llvm,convert-to-llvm,reconcile-unrealized-casts)"
)
_ROUNDINGS = {"rint": "roundeven", "floor": "floor", "ceil": "ceil", "trunc": "trunc"}
_OP = re.compile(r'"hivm\.hir\.(copy|vcast|vcmp|vgather|vnot)"\((.*?)\)(.*?) : \((.*)\) -> \(\)')
_REDUCE = re.compile(r'"hivm.hir.vreduce"\(\S+, (\S+)\).*reduce_op<(\w+)>.*, (memref<.*)\) -> \(\)')


def _element(type_):
    return re.match(r"(?:memref<[\d?x]*x)?(\w+)", type_)[1]


def _converted(source, target, mode):
    if source == target:
        return f"%y = math.{_ROUNDINGS[mode]} %x : {source}"
    wider = int(re.sub(r"\D", "", target)) > int(re.sub(r"\D", "", source))
    if "f" in source and "f" not in target:
        rounded = f"%r = math.{_ROUNDINGS[mode]} %x : {source}"
        return f"{rounded}  %y = arith.fptosi %r : {source} to {target}"
    names = {(True, True): ("truncf", "extf"), (False, False): ("trunci", "extsi")}
    name = names.get(("f" in source, "f" in target), ("sitofp", "sitofp"))[wider]
    return f"%y = arith.{name} %x : {source} to {target}"


def _as_loop(match):
    name, values = match[1], match[2].split(", ")
    types = re.findall(r"memref<.*?<ub>>|\w+", match[4])
    mode = re.search(r"_mode<(\w+)>", match[3])
    walked = 1 if name == "vgather" else 0
    source, target = _element(types[walked]), _element(types[-1])
    if name == "vgather":
        body = "%at = arith.index_cast %x : i32 to index"
        body += f"  %y = memref.load {values[0]}[%at] : {types[0]}"
    elif name == "vcmp":
        body, rhs = "", values[1]
        if types[1].startswith("memref"):
            body = f"%at = linalg.index 0 : index  %r = memref.load {rhs}[%at] : {types[1]}"
            rhs = "%r"
        compare = f"cmpf o{mode[1]}" if "f" in source else f"cmpi {mode[1]}"
        body += f"  %y = arith.{compare}, %x, {rhs} : {source}"
    elif name == "vnot":
        body = f"%ones = arith.constant -1 : {source}  %y = arith.xori %x, %ones : {source}"
    elif name == "vcast":
        body = _converted(source, target, mode[1])
    else:
        return f"linalg.copy ins({values[0]} : {types[0]}) outs({values[1]} : {types[1]})"
    rank = len(re.findall(r"[\d?]+x", types[-1]))
    same, kinds = "affine_map<({0}) -> ({0})>".format(",".join("ij"[:rank])), ['"parallel"'] * rank
    return (
        f"linalg.generic {{indexing_maps = [{same}, {same}], "
        f"iterator_types = [{','.join(kinds)}]}} ins({values[walked]} : {types[walked]}) "
        f"outs({values[-1]} : {types[-1]}) {{ ^bb0(%x: {source}, %old: {target}): {body}  "
        f"linalg.yield %y : {target} }}"
    )


def _with_start(match):
    """Their conversion combines with what the destination holds. Their library starts afresh."""
    destination, function, type_ = match.groups()
    dtype = np.dtype(_element(type_).replace("i", "int").replace("f", "float"))
    limits = np.iinfo(dtype) if dtype.kind == "i" else SimpleNamespace(min=-np.inf, max=np.inf)
    start = np.array({"sum": 0, "prod": 1, "max": limits.min, "min": limits.max}[function], dtype)
    name, element = f"%start{match.start()}", _element(type_)
    return (
        f"{name} = arith.constant {start.view(f'u{dtype.itemsize}'):#x} : {element}  "
        f"linalg.fill ins({name} : {element}) outs({destination} : {type_})  {match[0]}"
    )


def _engine(kernel):
    text = _REDUCE.sub(_with_start, _OP.sub(_as_loop, kernel.files["hivm.mlir"].decode()))
    # The core's number has no conversion either: it becomes the first argument.
    text = re.sub(r'"hivm.hir.get_block_idx".*', "arith.ori %core, %core : i64", text)
    signature = r"(%core: i64, \1 attributes {llvm.emit_c_interface} {"
    text = re.sub(r"\((%arg0: .*) attributes .*", signature, text)
    text = vendor.optimize(re.sub(r'.*"annotation.mark".*\n', "", text), *_CONVERSION)
    with ir.Context():
        module = ir.Module.parse(text)
        PassManager.parse(_TO_LLVM).run(module.operation)
        return ExecutionEngine(module, opt_level=0)


class VendorCpu(Simulator):
    """Takes the simulator's place."""

    def launch(self, kernel, buffers, sizes):
        kernel = self.plan.kernels[kernel]
        engine, properties, status = _engine(kernel), kernel.properties, new_status(kernel)
        arrays = [*buffers, *([] if status is None else [status.view(np.uint8)])]
        pointers = [ctypes.pointer(ctypes.pointer(get_ranked_memref_descriptor(a))) for a in arrays]
        numbers = [ctypes.pointer(ctypes.c_int64(sizes[p])) for p in properties["size_arguments"]]
        for core in range(properties["cores"]):
            engine.invoke(
                properties["entry"], ctypes.pointer(ctypes.c_int64(core)), *pointers, *numbers
            )
        raise_on_failure(kernel, status)
