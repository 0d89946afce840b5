"""Races the chat example's model against llama.cpp: speed, error and size at each precision.

`python -m benchmarks.decoding [--precision f32 int4 ...] [--prompt N]`. It needs gguf, and
llama-cpp-python as pip builds it for this CPU. The weights are downloaded on first use.
"""

import argparse
import ctypes
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import llama_cpp
import numpy as np
import torch
import transformers

import npucc

EXAMPLE = Path(__file__).parent.parent / "examples" / "chat" / "build.py"
FILE_TYPES = {
    "f32": llama_cpp.LLAMA_FTYPE_ALL_F32,
    "bf16": llama_cpp.LLAMA_FTYPE_MOSTLY_BF16,
    "int8": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "int4": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}
CAPACITY, NEW_TOKENS, RUNS = 2048, 64, 3
_SILENT = llama_cpp.llama_log_callback(lambda *_: None)

Reader = Callable[[np.ndarray, int], np.ndarray]
"""From tokens and the position of the first, to the next token's logits."""


def our_reader(exported: torch.export.ExportedProgram, precision: str, path: Path) -> Reader:
    npucc.compile(exported, precision=None if precision == "f32" else precision).save(path)
    program = npucc.load(path)

    def read(tokens: np.ndarray, position: int) -> np.ndarray:
        if not position:
            program.buffers["length"][:] = 0
        return program(tokens)

    return read


def write_gguf(model: transformers.PreTrainedModel, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CAPACITY)
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            pairs = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = pairs.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_reader(source: Path, vocabulary: int, precision: str, path: Path) -> Reader:
    how = llama_cpp.llama_model_quantize_default_params()
    how.ftype = FILE_TYPES[precision]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(how)):
        raise SystemExit(f"llama.cpp cannot convert the model to {precision}")
    weights = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx = settings.n_batch = CAPACITY
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    context = llama_cpp.llama_init_from_model(weights, settings)

    def read(tokens: np.ndarray, position: int) -> np.ndarray:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, position, -1)
        batch = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(batch, len(tokens))):
            raise SystemExit("llama.cpp cannot read the tokens")
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        return np.ctypeslib.as_array(logits, (vocabulary,)).copy()

    return read


def run(read: Reader, text: np.ndarray, expected: torch.Tensor) -> tuple[float, float, float]:
    """Tokens a second for the prompt and after it, and the mean KL divergence from float32."""
    prompt, start = len(text) - NEW_TOKENS, time.perf_counter()
    logits, middle = [read(text[:prompt], 0)], time.perf_counter()
    logits += [read(text[at : at + 1], at) for at in range(prompt, len(text))]
    end, got = time.perf_counter(), torch.from_numpy(np.stack(logits)).double().log_softmax(-1)
    divergence = (expected.exp() * (expected - got)).sum(-1).mean().item()
    return prompt / (middle - start), NEW_TOKENS / (end - middle), divergence


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", nargs="+", choices=FILE_TYPES, default=list(FILE_TYPES))
    parser.add_argument("--prompt", type=int, default=256, help="its length in tokens")
    options, example = parser.parse_args(), runpy.run_path(str(EXAMPLE))
    transformers.logging.disable_progress_bar()
    llama_cpp.llama_log_set(_SILENT, None)
    llama_cpp.llama_backend_init()
    model = transformers.AutoModelForCausalLM.from_pretrained(example["NAME"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["NAME"])
    words = " ".join((topics["execmodel"] + topics["compound"]).split())
    text = np.array(tokenizer(words).input_ids[: options.prompt + NEW_TOKENS])
    logits = model(torch.from_numpy(text)[None]).logits[0, options.prompt - 1 :]
    expected, exported = (
        logits.double().log_softmax(-1),
        example["methods"](model, CAPACITY)["read"],
    )
    print("| precision | | prompt tokens/s | new tokens/s | KL | file MB |")
    with tempfile.TemporaryDirectory() as name:
        write_gguf(model, source := Path(name, "source.gguf"))
        for precision in options.precision:
            files = {who: Path(name, f"{precision}.{who}") for who in ("llama.cpp", "npucc")}
            readers = {
                "llama.cpp": their_reader(source, logits.shape[-1], precision, files["llama.cpp"]),
                "npucc": our_reader(exported, precision, files["npucc"]),
            }
            runs = [[run(read, text, expected) for read in readers.values()] for _ in range(RUNS)]
            for (who, file), (prompt, new, divergence) in zip(files.items(), np.max(runs, axis=0)):
                cells = (
                    f"{prompt:.0f} | {new:.0f} | {divergence:.5f} | {file.stat().st_size / 1e6:.0f}"
                )
                print(f"| {precision} | {who} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
