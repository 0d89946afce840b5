"""The level of IR that the passes after `legalize` take."""

from npucc.passes.levels import Level

LEGALIZED = Level.of_dialect("ascend", made_by="--legalize")
