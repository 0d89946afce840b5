"""The `npucc` and `npucc-opt` commands."""
