"""Runs the benchmarks, prints ours beside the limit and the peers, and writes JSON. Times are microseconds."""

import argparse
import importlib
import importlib.util
import json
import platform
from pathlib import Path
from typing import Any

import paddle

import paddle_moe_ops as pmo

CPU_SUITES = ("cpu_layer", "encoder", "small_operators")
GPU_SUITES = (
    "gpu_layer",
    "gpu_block",
    "gpu_formats",
    "gpu_training",
    "gpu_sonic",
    "gpu_adapters",
    "gpu_sweep",
    "host_time",
)
COLUMNS = ("case", "device", "us", "limit_us", "peers")


def _describe(row: dict[str, Any]) -> str:
    limit = f"limit {row['limit_us']:9.1f}" if row.get("limit_us") else ""
    peers = [f"{name} {us:.1f} ({us / row['us']:.2f}x)" for name, us in row.get("peers", {}).items()]
    rest = [
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in row.items()
        if key not in COLUMNS and value is not None
    ]
    return f"{row['device']} {row['case']:42} {row['us']:10.1f}  {limit:15}  {', '.join(peers + rest)}"


def main() -> None:
    has_gpu = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
    every = (*GPU_SUITES, *CPU_SUITES)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(every)}; by default all that can run here")
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"), help="default: %(default)s")
    options = parser.parse_args()
    suites = options.suites or (every if has_gpu else CPU_SUITES)
    for suite in suites:
        if suite not in every:
            parser.error(f"there is no suite '{suite}'; choose from {', '.join(every)}")
        if suite in GPU_SUITES and not (has_gpu and importlib.util.find_spec("torch")):
            parser.error(
                f"{suite} needs a GPU, paddlepaddle-gpu and PyTorch, which makes its inputs and runs its peers"
            )

    report: dict[str, Any] = {
        "gpu": paddle.device.cuda.get_device_name() if has_gpu else None,
        "cpu": f"{platform.machine()}, {pmo.cpu_threads()} threads",
        "paddle": paddle.__version__,
    }
    print(", ".join(f"{key}: {value}" for key, value in report.items() if value))
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for suite in suites:
        paddle.set_device("gpu" if suite in GPU_SUITES else "cpu")
        for row in importlib.import_module(f"benchmarks.{suite}").run():
            print(_describe(row), flush=True)
            report.setdefault("rows", []).append({"suite": suite, **row})
            options.json.write_text(json.dumps(report, indent=1) + "\n")  # now, so that an interrupted run keeps it


if __name__ == "__main__":
    main()
