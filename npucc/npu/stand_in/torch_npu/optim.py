"""torch_npu's fused optimizers, which take the steps that torch's own do."""

import torch
from torch import Tensor, optim


class _Fused(optim.Optimizer):
    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        parameters = [each for group in self.param_groups for each in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


class NpuFusedAdadelta(optim.Adadelta, _Fused): ...


class NpuFusedAdam(optim.Adam, _Fused): ...


class NpuFusedAdamW(optim.AdamW, _Fused): ...


class NpuFusedRMSprop(optim.RMSprop, _Fused): ...


class NpuFusedSGD(optim.SGD, _Fused): ...
