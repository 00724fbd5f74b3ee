"""Granite's tokens a second on the CPU, beside llama.cpp's.

FOLDER keeps the converted models for a second run. docs/granite.md says how to build llama.cpp for this processor.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (it lets safetensors read bfloat16)
import numpy as np
import paddle
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

import paddle_moe_ops as pmo
from benchmarks.granite import MODEL

TOKENS, ROUNDS = 64, 5
DENSE_IN_BF16 = ["--token-embedding-type", "bf16", "--tensor-type", "attn_=bf16"]
# Our options for `quantize`, and llama-quantize's. Our converter leaves attention and the embedding in bfloat16.
CASES = {
    "bfloat16": (None, None),
    "4-bit experts": (
        ["--format", "wint4", "--group-size", "64"],
        [*DENSE_IN_BF16, "--tensor-type", "_exps=q4_k", "Q4_K"],
    ),
    "2-bit experts": (["--format", "wint2"], [*DENSE_IN_BF16, "--tensor-type", "_exps=q2_k", "Q2_K"]),
    "4-bit experts, against all of it in 4 bits": (["--format", "wint4", "--group-size", "64"], ["Q4_K_M"]),
}
# Linux's names, and ggml's.
INSTRUCTIONS = {"avx2": "avx2", "avx512f": "avx512", "avx512_vnni": "avx512_vnni", "avx512_bf16": "avx512_bf16"}


def write_gguf(source: Path, target: Path) -> None:
    """The weights in bfloat16, with no tokenizer, which llama-bench does not use."""
    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    writer = gguf.GGUFWriter(target, "granitemoe")
    writer.add_tokenizer_model("none")
    for setting, key in {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "block_count": "num_hidden_layers",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "layer_norm_rms_eps": "rms_norm_eps",
        "rope_freq_base": "rope_theta",
        "attention_scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }.items():
        getattr(writer, f"add_{setting}")(config[key])

    def add(name: str, values: np.ndarray) -> None:
        if values.ndim == 1 or "gate_inp" in name:
            writer.add_tensor(name, values.astype(np.float32))
        else:
            bits = np.ascontiguousarray(values).view(np.uint16)
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, values in tensors.items():
        if name.endswith("input_linear.weight"):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                add(f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half)
        elif name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            turned = values.reshape(-1, 2, head // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            add(names.get_name(name, [".weight"]), turned)
        else:
            add(names.get_name(name, [".weight"]), values)
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        step()


def unused_instructions(library: Path) -> list[str]:
    """The processor's that this libggml-cpu was built without, as packaged builds often are."""
    ggml, flags = ctypes.CDLL(str(library)), Path("/proc/cpuinfo").read_text().split()
    return [
        flag for flag, name in INSTRUCTIONS.items() if flag in flags and not getattr(ggml, f"ggml_cpu_has_{name}")()
    ]


def our_rate(model: paddle.nn.Layer) -> float:
    start = time.perf_counter()
    model.generate([1318], TOKENS)
    return TOKENS / (time.perf_counter() - start)


def their_rate(program: Path, file: Path) -> float:
    command = [program, "-m", file, "-p", "0", "-n", str(TOKENS), "-t", str(pmo.cpu_threads()), "-r", "1"]
    command += ["--load-mode", "none"]  # into its own memory, like ours: a mapped file would be read while it is timed
    return json.loads(subprocess.run([*command, "-o", "json"], capture_output=True, check=True).stdout)[0]["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.granite.generation", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama-bench, llama-quantize and libggml-cpu.so")
    arguments = parser.parse_args()
    folder, programs = arguments.folder, arguments.llama_cpp.resolve()
    try:
        if unused := unused_instructions(programs / "libggml-cpu.so"):
            parser.error(f"{programs}: built without {', '.join(unused)}; build it here with -DGGML_NATIVE=ON")
    except OSError as error:
        parser.error(str(error))
    source = Path(snapshot_download(MODEL))
    folder.mkdir(parents=True, exist_ok=True)
    paddle.set_device("cpu")
    if not (original := folder / "bf16.gguf").exists():
        write_gguf(source, original)
    print(f"tokens a second on {pmo.cpu_threads()} threads: the median of {ROUNDS} turns of {TOKENS}")
    for case, (options, their_options) in CASES.items():
        ours = folder / options[1] if options else source
        theirs = folder / f"{their_options[-1]}.gguf" if their_options else original
        if not (ours / "config.json").exists():
            subprocess.run([sys.executable, "-m", "paddle_moe_ops", "quantize", source, ours, *options], check=True)
        if not theirs.exists():
            command = [programs / "llama-quantize", *their_options[:-1], original, theirs, their_options[-1]]
            subprocess.run(command, capture_output=True, check=True)
        model = pmo.load(ours)
        model.end_tokens = ()
        turns = [(our_rate(model), their_rate(programs / "llama-bench", theirs)) for _ in range(ROUNDS)]
        rates = [statistics.median(rates) for rates in zip(*turns, strict=True)]
        sizes = sum(file.stat().st_size for file in ours.glob("*.safetensors")) >> 20, theirs.stat().st_size >> 20
        print(f"{case}: ours {rates[0]:.1f} ({sizes[0]} MiB), llama.cpp {rates[1]:.1f} ({sizes[1]} MiB)", flush=True)


if __name__ == "__main__":
    main()
