"""torch_npu's profiler as torch's own, which times the host, where the device's ops run."""

from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
from torch.profiler import ProfilerAction, schedule, tensorboard_trace_handler  # noqa: F401

ProfilerActivity = Enum("ProfilerActivity", "CPU NPU")

# These choose among a card's counters and file formats, so they have no effect.
_ExperimentalConfig = SimpleNamespace
ExportType = Enum("ExportType", "Db Text")
ProfilerLevel = Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
AiCMetrics = Enum(
    "AiCMetrics",
    "AiCoreNone ArithmeticUtilization L2Cache Memory MemoryAccess MemoryL0 MemoryUB "
    "PipeUtilization ResourceConflictRatio",
)


class profile(torch.profiler.profile):
    def __init__(
        self, *, activities: Any = None, experimental_config: Any = None, **options: Any
    ) -> None:
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)
