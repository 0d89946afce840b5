"""Takes control flow apart, so that all other passes see only straight graphs."""
