"""Report the build and the devices, try the kernels, and check and describe a checkpoint."""

import argparse
import platform
import signal
import subprocess
import sys
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import paddle

from paddle_moe_ops._paddle.library import cpu_instructions, cpu_threads, library_path
from paddle_moe_ops.cli.device import add_device_argument, gpu_count, use_device
from paddle_moe_ops.cli.models import add_revision_argument
from paddle_moe_ops.cli.tables import print_table, size
from paddle_moe_ops.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", nargs="?", help="a folder, or the hub name of a model that has been downloaded")
    parser.add_argument("--check", action="store_true", help="compare a small layer on the device with the reference")
    add_revision_argument(parser)
    add_device_argument(parser)


def run(options: argparse.Namespace) -> None:
    if options.device is not None and not options.check:
        raise ValueError("--device is for --check")
    if options.revision is not None and options.checkpoint is None:
        raise ValueError("--revision is for a checkpoint")
    use_device(options.device)
    facts = _installation()
    rows: list[list[str]] = []
    if options.checkpoint is not None:
        more, rows = _checkpoint(options.checkpoint, options.revision)
        facts |= more
    for name, value in facts.items():
        print(f"{name:<16}{value}")
    if rows:
        print()
        print_table(["layers", "up", "down", "experts' size", "bits"], rows, text_columns=3)
    if options.check:
        _check(paddle.get_device())


def _check(device: str) -> None:
    """In a process of its own, so that a kernel which crashes is reported like any other failure."""
    print(flush=True)
    # `-m` looks in the working folder first, where a checkout with no library would hide the installed package.
    beside_package = Path(__file__).parents[2]
    command = [sys.executable, "-m", "paddle_moe_ops.selfcheck", device]
    status = subprocess.run(command, cwd=beside_package, check=False).returncode
    if status == -signal.SIGPIPE:
        raise BrokenPipeError
    if status < 0:
        print(flush=True)  # ends the unfinished line
        raise ChildProcessError(f"the check crashed on {device} in the last case shown ({signal.strsignal(-status)})")
    if status:
        raise ChildProcessError(f"the check failed on {device}")


def _installation() -> dict[str, str]:
    try:
        version = metadata.version("paddle_moe_ops")
    except metadata.PackageNotFoundError:
        version = "from a source tree"
    facts = {
        "paddle_moe_ops": f"{version}, {library_path()}",
        "Paddle": f"{paddle.__version__}, {'CUDA' if paddle.is_compiled_with_cuda() else 'CPU'} build",
        "formats": ", ".join(FORMATS),
        "cpu": f"{platform.machine()}, {cpu_instructions()} kernels, {cpu_threads()} threads",
    }
    for number in range(gpu_count()):
        gpu = paddle.device.cuda.get_device_properties(number)
        facts[f"gpu:{number}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size(gpu.total_memory)}"
    return facts


def _checkpoint(name: str, revision: str | None) -> tuple[dict[str, str], list[list[str]]]:
    from paddle_moe_ops.checkpoint.reader import Checkpoint, runs
    from paddle_moe_ops.checkpoint.stored_layer import StoredLayer

    checkpoint = Checkpoint(name, download=False, revision=revision)
    settings, quantization = checkpoint.settings, checkpoint.quantization
    layers = [StoredLayer(checkpoint, number, keep_quantized=True) for number in checkpoint.moe_layers]
    total, routed = checkpoint.shards.nbytes, sum(layer.expert_bytes for layer in layers)
    shared = settings.get("shared_intermediate_size")
    facts = {
        "checkpoint": str(checkpoint.source.folder),
        "family": f"{checkpoint.family.name}, {layers[0].dtype}",
        "layers": f"{checkpoint.num_layers}, of which {len(layers)} have experts",
        "experts": "{num_experts} of {hidden_size} x {intermediate_size}, top {top_k}".format(**settings)
        + (f", and a shared one of width {shared}" if shared else ""),
        "size": f"{size(total)}, of which {size(routed)} is routed experts",
    }
    if packed := [layer.shared for layer in layers if layer.shared and layer.shared.formats]:
        formats = sorted({format for pair in packed for format in pair.formats.values()})
        loaded = sum(pair.loaded_bytes(layers[0].dtype) for pair in packed)
        facts["shared experts"] = f"{len(packed)} in {' and '.join(formats)}, {size(loaded)}"
    if quantization.source:
        loaded = sum(layer.routed.loaded_bytes(layer.dtype) for layer in layers)
        facts["published as"] = (
            f"{quantization.source.get('quant_method', 'modelopt')}; the routed experts load as {size(loaded)}"
        )
    if obstacles := {reason for layer in layers for reason in layer.routed.obstacles.values()}:
        facts["expanded"] = f"some experts, since {'; '.join(sorted(obstacles))}"
    if quantization.formats:
        facts["row order"] = quantization.k_order or "not stated; wint2 layers need k_order"
    if quantization.k_order:
        facts["calibrated"] = "yes" if quantization.calibrated else "no"
    alike = defaultdict(list)
    for layer in layers:
        alike[layer.encodings].append(layer)
    rows = []
    for encodings, group in alike.items():
        count = sum(layer.expert_bytes for layer in group)
        bits = 8 * count / checkpoint.weights_per_layer / len(group)
        rows.append([runs([layer.number for layer in group]), *encodings, size(count), f"{bits:.2f}"])
    return facts, rows
