"""Reduced precision, spelled as float products of operands that have been rounded."""
