"""The front door of `torch.compile`: from Dynamo's graphs to functions that call kernels."""
