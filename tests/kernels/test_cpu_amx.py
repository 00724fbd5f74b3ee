"""The AMX products: on the processor if it has them, and otherwise with each of their instructions emulated."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import paddle
import pytest

from builder.toolchain import find_cxx
from paddle_moe_ops._paddle.library import cpu_instructions
from tests.support import hooks
from tests.support.moe_cases import Case
from tests.support.processes import run_with


def cases():
    for rows in (15, 16, 17, 32, 33, 70):
        yield Case.random(rows, 141, 43, 1, 1, biases=True)
    yield Case.random(70, 1061, 141, 3, 2, biases=True)  # three blocks deep, of which the last is no multiple of a tile
    yield Case.random(1200, 37, 35, 2, 2)  # weight gradients that accumulate
    for kinds in (("wint2-bytes", "trellis2-bytes"), ("mxfp4", "fp8")):
        yield Case.random(40, 576, 192, 3, 2, kind=kinds[0], w2_kind=kinds[1]).with_lora(4)


def print_digests():
    paddle.set_device("cpu")
    emulator, emulated = ctypes.CDLL(os.environ["PADDLE_MOE_OPS_EMULATOR"]), cpu_instructions() != "AMX"
    if emulated:
        emulator.install()
        hooks.assume_amx()
    hooks.poison(0xFF)
    for case in cases():
        for result in case.safe_from_cancelling().check_gradients().values():
            print(hashlib.sha256(result.tobytes()).hexdigest())
    assert cpu_instructions() == "AMX" and (emulator.emulated_products() > 0) == emulated


@pytest.mark.skipif("avx512_bf16" not in Path("/proc/cpuinfo").read_text(), reason="the panels need AVX512-BF16")
def test_results_are_right_and_threads_change_no_bit(tmp_path):
    source, emulator = Path(__file__).with_name("amx_emulator.cc"), tmp_path / "emulator.so"
    subprocess.run([*shlex.split(find_cxx()), "-O3", "-shared", "-fPIC", source, "-o", emulator], check=True)
    alone, together = (run_with(print_digests, isa="amx", num_threads=count, emulator=emulator) for count in (1, 3))
    assert len(alone) > 50 and together == alone
