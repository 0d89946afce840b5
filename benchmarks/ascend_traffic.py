"""Simulates each workload on the Ascend, and prints the table of docs/ascend-kernels.md.

python -m benchmarks.ascend_traffic [names]
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import ascendnpuir
import torch
from torch.utils._pytree import tree_leaves
from torch_mlir import fx, ir

import npucc
from benchmarks.workloads import WORKLOADS
from npucc.aot.exporting import export
from npucc.tools.profiling import profile

COMPILER = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
AUTO_SCHEDULER = ["--enable-hfusion-compile", "--enable-torch-compile", "--block-dim=48"]


def vendor_compiles(text: str, *flags: str) -> bool:
    """Whether Huawei's compiler gets as far as its last step, which needs the CANN toolkit."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(text)
        options = ["--target=Ascend910B2", "--enable-hivm-compile", "--save-temps=steps"]
        command = [COMPILER, "kernel.mlir", *options, *flags, "-o", "kernel.o"]
        subprocess.run(command, cwd=folder, capture_output=True)
        return Path(folder, "steps", "module.hivm.opt.mlir").exists()


def as_device_function(exported: torch.export.ExportedProgram) -> str:
    """The whole workload in the torch dialect, marked as the auto-scheduler's entry."""
    module = fx.export_and_import(exported, output_type="torch")
    with module.context as context:
        context.allow_unregistered_dialects = True
        attributes = module.body.operations[0].attributes
        attributes["hacc.entry"] = ir.UnitAttr.get()
        attributes["hacc.function_kind"] = ir.Attribute.parse("#hacc.function_kind<DEVICE>")
    return str(module)


def row(name: str) -> tuple[float, list[str]]:
    torch.manual_seed(0)
    function, args = WORKLOADS[name](1)
    exported = export(function, args, {}, None)
    program = npucc.compile(exported, target="ascend910b")
    report = npucc.check(program, function, args)
    if not report.passed:
        raise SystemExit(f"{name} differs from eager:\n{report}")
    measured = profile(program, args)
    least = sum(tensor.nbytes for tensor in tree_leaves((args, function(*args))))
    traffic = sum(launch.moved_bytes for launch in measured.launches) / least
    ours = all(
        vendor_compiles(kernel.files["hivm.mlir"].decode()) for kernel in program.plan.kernels
    )
    theirs = vendor_compiles(as_device_function(exported), *AUTO_SCHEDULER)
    cells = [name, len(measured.launches), f"{traffic:.2f}", f"{measured.microseconds:.1f}"]
    return traffic, [*map(str, cells), *("yes" if each else "no" for each in (ours, theirs))]


def main(names: list[str]) -> None:
    titles = [
        "launches",
        "traffic",
        "estimated µs",
        "our HIVM accepted",
        "auto-scheduler compiles it",
    ]
    print(f"| workload | {' | '.join(titles)} |\n|---|--:|--:|--:|---|---|")
    ratios = []
    for name in names or WORKLOADS:
        traffic, cells = row(name)
        ratios.append(traffic)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"| geometric mean | | {statistics.geometric_mean(ratios):.2f} | | | |")


if __name__ == "__main__":
    main(sys.argv[1:])
