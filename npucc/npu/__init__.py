"""`import npucc.npu` registers a torch device named `npu`, whose ops run as npucc kernels."""

from npucc.npu.registration import register

register()
