"""One name means one thing."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ["dialects", "passes", "runtime", "npucc"]
NAMED_BY_OTHERS = ["npucc/npu/module", "npucc/npu/stand_in"]  # torch.npu, and torch_npu


def public_classes():
    for folder in FOLDERS:
        for path in (each.relative_to(ROOT) for each in (ROOT / folder).rglob("*.py")):
            is_link = (ROOT / folder / path.parts[1]).is_symlink()
            if not is_link and not any(map(path.is_relative_to, NAMED_BY_OTHERS)):
                for node in ast.parse((ROOT / path).read_text(encoding="utf-8")).body:
                    if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                        yield path, node


def test_only_an_op_and_its_mirror_share_a_name():
    """An op's dialect is part of its name, and its mirror is a plain class in `dialects/`."""
    ops, others = defaultdict(list), defaultdict(list)
    for path, node in public_classes():
        is_op = path.parts[0] == "dialects" and any(each.arg == "name" for each in node.keywords)
        (ops if is_op else others)[node.name].append(path)
    assert ops and others
    clashes = {
        name: list(map(str, paths + ops[name]))
        for name, paths in others.items()
        if len(paths) > 1 or (ops[name] and paths[0].parts[0] != "dialects")
    }
    assert not clashes
