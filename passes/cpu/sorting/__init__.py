"""Sorts on a CPU: bitonic networks on vectors of packed records."""
