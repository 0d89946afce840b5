"""Native code that every call uses, whatever its target, and how that is written and linked."""
