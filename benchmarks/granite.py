"""The table of docs/granite.md: python -m benchmarks.granite FOLDER.

FOLDER keeps the converted checkpoints, the cost of making them and their perplexities, so a second run only times them.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from examples.granite import tasks
from examples.granite.model import Granite
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer

ORIGINAL, CALIBRATED = "bf16", "-calibrated"
FORMATS = ("wint2", "wint2.5", "wint2.75")
OPTIONS = {f"{format}{suffix}": ["--format", format] for format in FORMATS for suffix in ("", CALIBRATED)}
MIX = "--format wint2 --rule 0-5=wint4 --rule 7=wint4 --rule 19-20=wint2.75 --rule 21-23=wint4"
OPTIONS[f"mix{CALIBRATED}"] = MIX.split()
PROMPT, TIMED_TOKENS = "The three longest rivers of Europe are", 64


def run(module: str, *arguments: object) -> dict[str, float]:
    """What a command costs, in a process of its own."""
    # Importing Paddle set this to 1, which would give the command's NumPy fewer threads than it has from a shell.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=sys.stderr, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_bytes": 1024 * usage.ru_maxrss}


def convert(source: Path, folder: Path, name: str) -> dict[str, float]:
    states = folder / "states.safetensors"
    if name.endswith(CALIBRATED) and not states.exists():
        run("examples.granite", "calibrate", states, "--model", source)
    calibration = ["--calibration", states] if name.endswith(CALIBRATED) else []
    return run("paddle_moe_ops", "quantize", source, folder / name, "--device", "cpu", *OPTIONS[name], *calibration)


def seconds_per_token(model: Granite, prompt: list[int]) -> tuple[float, float]:
    """Medians, for the whole model and for its MoE blocks."""
    marks: list[float] = []  # entering and leaving a block, in turn
    for layer in model.layers:
        layer.moe.register_forward_pre_hook(lambda *_: marks.append(time.perf_counter()))
        layer.moe.register_forward_post_hook(lambda *_: marks.append(time.perf_counter()))
    whole, blocks, start = [], [], time.perf_counter()
    for _ in tasks.generate(model, prompt, TIMED_TOKENS + 1):
        whole.append(time.perf_counter() - start)
        blocks.append(sum(marks[1::2]) - sum(marks[0::2]))
        marks.clear()
        start = time.perf_counter()
    return statistics.median(whole[1:]), statistics.median(blocks[1:])


def measure(checkpoint_folder: Path, known: dict[str, float]) -> list[str]:
    """A row's cells. Adds the perplexity to `known`."""
    checkpoint, tokenizer = Checkpoint(checkpoint_folder), tasks.load_tokenizer(checkpoint_folder)
    model = Granite(checkpoint_folder)
    if "perplexity" not in known:
        known["perplexity"] = tasks.perplexity(model, tasks.windows(tokenizer, tasks.TEXTS / "evaluation.txt"))
    whole, blocks = seconds_per_token(model, tokenizer.encode(PROMPT).ids)
    expert_bytes = statistics.mean(StoredLayer(checkpoint, layer).expert_bytes for layer in checkpoint.moe_layers)
    cost = "{:.0f} s, {:.0f} CPU s, {:.0f} MiB"
    return [
        f"{8 * expert_bytes / checkpoint.weights_per_layer:.2f}",
        f"{checkpoint.shards.nbytes / 2**20:.0f}",
        f"{known['perplexity']:.2f}",
        f"{1 / whole:.1f}",
        f"{1000 * blocks:.1f}",
        cost.format(known["seconds"], known["cpu_seconds"], known["peak_bytes"] / 2**20) if "seconds" in known else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.granite", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", choices=[ORIGINAL, *OPTIONS], default=[ORIGINAL, *OPTIONS])
    options = parser.parse_args()
    logging.getLogger().setLevel(logging.WARNING)
    options.folder.mkdir(parents=True, exist_ok=True)
    source, record = tasks.find_folder(tasks.MODEL), options.folder / "results.json"
    results: dict[str, Any] = json.loads(record.read_text()) if record.exists() else {}

    # First, because a child's peak memory counts that of this process so far.
    for name in options.rows:
        if name != ORIGINAL and not (options.folder / name / "config.json").exists():
            results[name] = convert(source, options.folder, name)
            record.write_text(json.dumps(results, indent=2))
    print(
        "| experts | bits | MiB | perplexity | tokens/s | MoE ms a token | conversion |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    for name in options.rows:
        cells = measure(source if name == ORIGINAL else options.folder / name, results.setdefault(name, {}))
        record.write_text(json.dumps(results, indent=2))
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
