"""Draws random programs and compares them with eager. `make fuzz` runs it."""

import argparse
import os
import random

from fuzz.campaign import Campaign

_DEEDS = {
    "products": "multiplies matrices",
    "orders": "sorts or searches",
    "moves": "resizes, pads, joins or looks up",
    "levels": "multiplies dequantized integers",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first one's")
    parser.add_argument("--simulator", action="store_true", help="for the Ascend, not the CPU")
    for focus, deed in _DEEDS.items():
        parser.add_argument(
            f"--{focus}",
            dest="focus",
            action="store_const",
            const=focus,
            help=f"each program {deed}",
        )
    parser.add_argument("--no-shrinking", action="store_true")
    options = parser.parse_args()
    os.environ["NPUCC_CACHE"] = ""  # no program is ever drawn again
    seeds, failed = range(options.seed, options.seed + options.programs), 0
    print(f"seeds {seeds[0]} to {seeds[-1]}", flush=True)
    with Campaign() as campaign:
        for seed in seeds:
            shrinks = not options.no_shrinking
            if report := campaign.report(seed, options.simulator, shrinks, options.focus):
                failed += 1
                print(f"\n{report}", flush=True)
    print(f"{len(seeds) - failed} passed, {failed} failed")
    raise SystemExit(failed > 0)
