"""The table in docs/supported-ops.md is that of the lowerings. Run this file to rewrite it."""

import re
from collections import defaultdict
from pathlib import Path

import torch
import torch.ao.quantization.fx._decomposed  # and so does this

import npucc.capture.keyed_ops  # noqa: F401 (defines ops that have lowerings)
from npucc.passes.lowering import LOWERINGS

PAGE = Path(__file__).parents[2] / "docs" / "supported-ops.md"


def current_page():
    families = defaultdict(set)
    for key, lowering in LOWERINGS.items():
        namespace, name, *_ = key.split(".")
        if namespace == "aten":
            families[lowering.family].add(f"`{name}`")
    rows = [f"| {family} | {', '.join(sorted(families[family]))} |" for family in sorted(families)]
    table = "\n".join(["", "| family | ops |", "|---|---|", *rows, ""])
    return re.sub(r"(?s)(?<=<!-- lowerings -->).*(?=<!-- end -->)", table, PAGE.read_text("utf-8"))


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == current_page(), f"run python {__file__}"


def test_every_lowering_names_an_op_of_torch():
    for key in LOWERINGS:
        namespace, name, overload = [*key.split("."), "default"][:3]
        op = getattr(getattr(torch.ops, namespace), name)
        assert namespace == "higher_order" or overload in op.overloads(), key


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
