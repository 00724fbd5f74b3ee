"""The table of docs/granite.md: our formats and llama.cpp's on the same experts, text and calibration.

FOLDER keeps each row's checkpoint, and results.json, so a row is made once. Delete its checkpoint to make it again.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.ggml_types import GgmlType
from benchmarks.granite import MODEL, TEXTS
from benchmarks.granite.ggml_experts import TYPES
from benchmarks.granite.report import ORIGINAL, OURS, RESULTS, Row, read_results, table
from paddle_moe_ops.checkpoint.reader import Checkpoint
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer

ROWS = (ORIGINAL, *OURS, *TYPES)


def run(module: str, *arguments: object) -> tuple[str, Row]:
    """What a module prints and what it costs, in a process of its own."""
    # Importing Paddle set this to 1, which would give the command's NumPy fewer threads than it has from a shell.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    return output, {"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_bytes": 1024 * usage.ru_maxrss}


def convert(name: str, source: Path, target: Path, ggml: Path) -> Row:
    """Returns the cost."""
    if name in OURS:
        return run("paddle_moe_ops", "quantize", source, target, *OURS[name].split(), "--device=cpu")[1]
    if not (importance := target.with_name("importance.npz")).exists():
        run("benchmarks.granite.importance", source, importance)
    run("benchmarks.granite.ggml_experts", source, target, name, importance, ggml)
    return {}  # the cost is that of our scripts, and says little about llama.cpp


def sizes(model: Path, bits: float | None = None) -> Row:
    """Bits for each weight of the routed experts, by default as they are stored, and the whole model's bytes."""
    checkpoint = Checkpoint(model)
    weights = checkpoint.weights_per_layer * len(checkpoint.moe_layers)
    stored = sum(StoredLayer(checkpoint, layer).expert_bytes for layer in checkpoint.moe_layers)
    bits = bits or 8 * stored / weights
    return {"bits": bits, "bytes": checkpoint.shards.nbytes - stored + bits * weights / 8}


def scores(model: Path, text: str, *options: object) -> Row:
    arguments = "perplexity", model, "--text", TEXTS / text, *options, "--json", "--device=cpu"
    return json.loads(run("paddle_moe_ops", *arguments)[0])


def make_row(name: str, source: Path, folder: Path, ggml: Path) -> None:
    """Each step is recorded as it ends, so that an interrupted run loses little."""
    model, row = source if name == ORIGINAL else folder / name, read_results(folder).get(name, {})

    def record(new: Row) -> None:
        row.update(new)
        (folder / RESULTS).write_text(json.dumps(read_results(folder) | {name: row}, indent=2))

    if not (model / "config.json").exists():
        row.clear()
        record(convert(name, source, model, ggml))
    if "bits" not in row:
        record(sizes(source, GgmlType(ggml, name).bits) if name in TYPES else sizes(model))
    if "short" not in row:  # a reference doubles the time, so only this text has one
        record({"short": scores(model, "evaluation.txt", *([] if name == ORIGINAL else ["--reference", source]))})
    if "long" not in row:
        record({"long": scores(model, "long_evaluation.txt")})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.granite", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="those to make (default: all)")
    parser.add_argument("--llama-cpp", type=Path, metavar="BIN", help="the folder of libggml-base.so, for its rows")
    options = parser.parse_args()
    ggml = (options.llama_cpp or Path()).resolve() / "libggml-base.so"
    if (theirs := [name for name in options.rows if name in TYPES]) and not ggml.exists():
        parser.error(f"the row {theirs[0]} needs libggml-base.so; pass its folder as --llama-cpp, or choose --rows")
    options.folder.mkdir(parents=True, exist_ok=True)
    source = Path(snapshot_download(MODEL))
    for name in options.rows:
        make_row(name, source, options.folder, ggml)
    print(table(read_results(options.folder)))


if __name__ == "__main__":
    main()
