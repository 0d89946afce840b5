"""Passes on the whole graph, up to and including fusion."""
