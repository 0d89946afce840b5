"""A model's own tensors as the bytes that a plan expects."""

import numpy as np
import torch

from npucc.runtime.arrays import Form
from npucc.runtime.expressions import Evaluator
from npucc.runtime.memory import bytes_at
from npucc.runtime.plan import GlobalBuffer
from npucc.tensors.arrays import Tensors


def bytes_of(weight: torch.Tensor, buffer: GlobalBuffer) -> np.ndarray:
    """A view of a weight's memory, which keeps it alive, laid out as the static `buffer` is."""
    form = Form.at(buffer, Evaluator(()))
    weight = Tensors().conformed(weight, form)
    return bytes_at(weight.data_ptr(), form.nbytes, owner=weight)
