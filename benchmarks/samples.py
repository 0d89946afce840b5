"""Inputs that an error is worth measuring on: a photograph, English text or a hum."""

from pydoc_data.topics import topics

import torch
import transformers
from sklearn.datasets import load_sample_images

from benchmarks.contenders import Inputs
from benchmarks.models import FirstOutput

CALIBRATION_SAMPLES = 16
_SAMPLE_RATE = 16000


def sample(model: FirstOutput, like: Inputs) -> Inputs:
    """Another one in each call."""
    first, *others = like
    if first.ndim == 4:
        return (_photograph(first.shape[2:]),)
    if first.is_floating_point():
        return (_hum(first.shape[-1]).expand_as(first),)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.model.name_or_path)
    words = topics["compound"].split()[torch.randint(4000, ()) :][: first.numel()]
    tokens = tokenizer(" ".join(words), truncation=True, max_length=first.numel()).input_ids
    return torch.tensor(tokens).view_as(first), *others


def _photograph(size: torch.Size) -> torch.Tensor:
    """A crop of one of scikit-learn's two."""
    photo = torch.tensor(load_sample_images().images[torch.randint(2, ())]).permute(2, 0, 1)
    top, left, side = (int(torch.randint(*each, ())) for each in ((0, 100), (0, 300), (150, 320)))
    crop = photo[None, :, top : top + side, left : left + side] / 255
    crop = torch.nn.functional.interpolate(crop, size, mode="bilinear")
    return ((crop - 0.45) / 0.226).contiguous()


def _hum(length: int) -> torch.Tensor:
    seconds = torch.arange(length) / _SAMPLE_RATE
    tones = (seconds * 6.28 * (100 + 900 * torch.rand(8, 1))).sin()
    return (tones * (seconds * 20 * torch.rand(8, 1)).sin()).sum(0) / 1.4
