"""The --device option."""

import argparse
import re

import paddle


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, gpu or gpu:N (default: the first GPU if there is one)")


def gpu_count() -> int:
    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def use_device(name: str | None) -> None:
    if name is None:
        return
    match = re.fullmatch(r"cpu|gpu(?::(\d+))?", name)
    if not match or (name != "cpu" and int(match[1] or 0) >= gpu_count()):
        present = ["cpu", *(f"gpu:{number}" for number in range(gpu_count()))]
        raise ValueError(f"--device is {name!r} but this Paddle has only {', '.join(present)}")
    paddle.set_device(name)
