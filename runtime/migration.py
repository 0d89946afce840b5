"""Brings the contents of an artifact of an earlier format up to the current one."""

from typing import Any

import numpy as np


def migrate(version: int, manifest: dict[str, Any], entries: dict[str, np.ndarray]) -> Any:
    """The manifest in today's form. Fields that format 2 added have defaults that suit format 1."""
    if version > 1:
        return manifest
    plan, signature = manifest["plan"], manifest["signature"]
    if plan["target"].startswith("ascend"):
        from npucc.runtime.ascend.early_kernels import mark_overruns

        plan["spare_bytes"] = 32
        mark_overruns(plan, entries)
    state = [{"storage": n, "offset": 0} for n in range(len(signature["state"]))]
    return manifest | {
        "name": "forward",
        "constants": [plan["constants"]],
        "state": state,
        "zeros": {},
    }
