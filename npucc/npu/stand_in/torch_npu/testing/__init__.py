"""The helpers that torch_npu's tests are written with."""
