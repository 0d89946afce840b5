"""The state of the device's default generator."""

from collections.abc import Iterable

from torch import Tensor

from npucc.npu.generators import default
from npucc.npu.module.devices import DeviceLike, set_device

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def manual_seed(seed: int) -> None:
    default.manual_seed(int(seed))


manual_seed_all = manual_seed
seed = seed_all = default.seed
initial_seed = default.initial_seed


def get_rng_state(device: DeviceLike = None) -> Tensor:
    set_device(device)
    return default.get_state()


def set_rng_state(new_state: Tensor, device: DeviceLike = None) -> None:
    set_device(device)
    default.set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
