"""Races npucc against its peers. Run `python -m benchmarks --help`."""

import os

os.environ["NPUCC_CACHE"] = ""  # a compile that is timed starts from nothing
