"""The table of docs/granite.md: python -m benchmarks.granite FOLDER.

FOLDER keeps the converted checkpoints, the cost of making them and their scores, so a second run only times them.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import paddle

import paddle_moe_ops as pmo
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.model.tokenizer import load_tokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = Path(__file__).with_name("texts")
ORIGINAL, CALIBRATED = "bf16", "-calibrated"
FORMATS = ("wint2", "wint2.5", "wint2.75")
OPTIONS = {f"{format}{suffix}": ["--format", format] for format in FORMATS for suffix in ("", CALIBRATED)}
MIX = "--format wint2 --rule 0-5=wint4 --rule 7=wint4 --rule 19-20=wint2.75 --rule 21-23=wint4"
OPTIONS[f"mix{CALIBRATED}"] = MIX.split()
PROMPT, TIMED_TOKENS = "The three longest rivers of Europe are", 64


def run(*arguments: object) -> tuple[str, dict[str, float]]:
    """What a command prints and what it costs, in a process of its own."""
    # Importing Paddle set this to 1, which would give the command's NumPy fewer threads than it has from a shell.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command, start = [sys.executable, "-m", "paddle_moe_ops", *map(str, arguments), "--device=cpu"], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return output, {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_bytes": 1024 * usage.ru_maxrss}


def convert_and_score(name: str, model: str, text: Path | None, known: dict[str, float]) -> None:
    """Adds to `known` what it lacks."""
    if name != ORIGINAL and not Path(model, "config.json").exists():
        calibration = ["--text", text] if text else ["--calibrate"]
        known.clear()
        known |= run("quantize", MODEL, model, *OPTIONS[name], *(calibration if name.endswith(CALIBRATED) else []))[1]
    if "kl_divergence" not in known:
        scores = run("perplexity", model, "--text", TEXTS / "evaluation.txt", "--reference", MODEL, "--json")[0]
        known |= json.loads(scores)


def tokens_a_second(checkpoint: Checkpoint) -> float:
    model = pmo.load(checkpoint.source.folder)
    prompt = load_tokenizer(checkpoint.source, model.vocab_size).encode(PROMPT)
    model.end_tokens = ()
    times = [time.perf_counter() for _ in model.stream(prompt, TIMED_TOKENS + 1)]
    return 1 / statistics.median(later - earlier for earlier, later in pairwise(times))


def cells(checkpoint: Checkpoint, known: dict[str, float]) -> list[str]:
    expert_bytes = statistics.mean(StoredLayer(checkpoint, layer).expert_bytes for layer in checkpoint.moe_layers)
    cost = "{:.0f} s, {:.0f} CPU s, {:.0f} MiB"
    return [
        f"{8 * expert_bytes / checkpoint.weights_per_layer:.2f}",
        f"{checkpoint.shards.nbytes / 2**20:.0f}",
        f"{known['perplexity']:.2f}",
        f"{known['kl_divergence']:.2f}",
        f"{tokens_a_second(checkpoint):.1f}",
        cost.format(known["seconds"], known["cpu_seconds"], known["peak_bytes"] / 2**20) if "seconds" in known else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.granite", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", choices=[ORIGINAL, *OPTIONS], default=[ORIGINAL, *OPTIONS])
    parser.add_argument("--text", type=Path, help="to calibrate on (default: the built-in text)")
    options = parser.parse_args()
    logging.getLogger().setLevel(logging.WARNING)
    paddle.set_device("cpu")
    options.folder.mkdir(parents=True, exist_ok=True)
    record = options.folder / "results.json"
    results: dict[str, Any] = json.loads(record.read_text()) if record.exists() else {}
    models = {name: MODEL if name == ORIGINAL else str(options.folder / name) for name in options.rows}

    # First, because a child's peak memory counts that of this process so far.
    for name, model in models.items():
        convert_and_score(name, model, options.text, results.setdefault(name, {}))
        record.write_text(json.dumps(results, indent=2))
    print("| experts | bits | MiB | perplexity | KL | tokens/s | conversion |\n|---|--:|--:|--:|--:|--:|--:|")
    for name, model in models.items():
        print(f"| {' | '.join([name, *cells(Checkpoint(model), results[name])])} |", flush=True)


if __name__ == "__main__":
    main()
