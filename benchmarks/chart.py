"""Draws the README's chart."""

from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.kernels import Results, speedups

_MARKS = {
    "program": ("npucc, ahead of time", "D", "#0b3d91"),
    "onnx_runtime": ("ONNX Runtime", "o", "#d9822b"),
    "floor": ("streaming the data once", "|", "#444444"),
}


def draw(results: Results, path: Path) -> None:
    ours = dict(sorted(speedups(results, "torch_compile").items(), key=lambda item: item[1]))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "npucc"})
    figure, axes = plt.subplots(figsize=(8, 1.3 + 0.24 * len(ours)), layout="constrained")
    bars = [ratio - 1 for ratio in ours.values()]
    axes.barh(list(ours), bars, left=1, color="#8fb4ea", label="npucc, torch.compile")
    for contender, (label, marker, colour) in _MARKS.items():
        ratios = speedups(results, contender)
        axes.scatter(list(ratios.values()), list(ratios), 18, colour, marker, label=label, zorder=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("speed-up over the better of eager and Inductor")
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})
