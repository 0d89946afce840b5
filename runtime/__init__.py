"""Runs compiled programs and reads and writes their artifacts, without torch."""
