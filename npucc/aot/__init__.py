"""Ahead-of-time compilation: from a model to a `Program`."""
