"""Branch-free expansions of the float functions that a target lacks."""
