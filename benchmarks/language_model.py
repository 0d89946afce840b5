"""Runs the chat example's model, and prints the figures of docs/language-models.md.

`python -m benchmarks.language_model [--target ascend910b] [--tokens N]`. It fails unless the N
greedy tokens are `generate()`'s. The weights are downloaded on first use.
"""

import argparse
import itertools
import runpy
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import npucc
from npucc.tools.profiling import profile

EXAMPLE = Path(__file__).parent.parent / "examples" / "chat"
PROMPT = "The capital of France is"


def print_estimate(program: npucc.Program) -> None:
    logits = np.zeros(program["sample"].plan.buffers[program["sample"].plan.inputs[0]].shape, "f4")
    calls = {"read": (np.ones(1, np.int64),), "sample": (logits, np.ones((), np.float32))}
    profiles = {name: profile(program[name], args) for name, args in calls.items()}
    print("| method | launches | estimated µs | roofline µs |\n|---|--:|--:|--:|")
    for name, each in profiles.items():
        print(f"| {name} | {len(each.launches)} | {each.microseconds:.0f} | {each.roofline:.0f} |")
    estimate = sum(each.microseconds for each in profiles.values())
    roofline = sum(each.roofline or 0 for each in profiles.values())
    print(f"\n{1e6 / estimate:.0f} tokens a second, and {1e6 / roofline:.0f} at the roofline.")
    print("Simulated for a 910B2: nothing ran on a card.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--target", default="cpu", help="cpu, in float32, or ascend910b, in float16"
    )
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--capacity", type=int, default=2048, help="of the cache, in tokens")
    options = parser.parse_args()
    build, run = (runpy.run_path(str(EXAMPLE / name)) for name in ("build.py", "run.py"))
    is_simulated = options.target != "cpu"

    transformers.logging.disable_progress_bar()
    dtype = torch.float16 if is_simulated else torch.float32
    tokenizer = transformers.AutoTokenizer.from_pretrained(build["NAME"])
    model = transformers.AutoModelForCausalLM.from_pretrained(build["NAME"], dtype=dtype)
    prompt, count = tokenizer(PROMPT).input_ids, options.tokens
    greedy = {"do_sample": False, "max_new_tokens": count or 1, "eos_token_id": None}
    expected = model.generate(torch.tensor([prompt]), **greedy)[0, len(prompt) :][:count].tolist()
    program = npucc.compile(build["methods"](model, options.capacity), target=options.target)
    if is_simulated:
        print_estimate(program)

    tokens, times = [], []
    for token in itertools.islice(run["generate"](program, prompt, 0), count):
        tokens.append(token)
        times.append(time.perf_counter())
    if tokens != expected:
        raise SystemExit(f"generate() gives {expected}, but the program gives {tokens}")
    print(f"{count} tokens are generate()'s: {PROMPT + tokenizer.decode(tokens)!r}")
    if count > 1 and not is_simulated:
        print(f"{1 / np.median(np.diff(times)):.0f} tokens a second, by the median token.")


if __name__ == "__main__":
    main()
