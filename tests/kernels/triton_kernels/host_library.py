"""Builds the fused layer's GPU host code and its launchers with no CUDA. A cubin's bytes just name its variant."""

import importlib
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import triton

from builder.toolchain import find_cxx
from kernels.codegen import tables
from kernels.codegen.__main__ import write_source
from kernels.codegen.compiler import Cubin, compile_kernel
from kernels.codegen.render import render_header
from tests.kernels.triton_kernels.interpreter import WithOutType

SOURCES = [
    Path(__file__).with_name("host.cc"),
    *tables.ROOT.glob("kernels/fused_moe/gpu/*.cc"),
    *tables.ROOT.glob("kernels/fused_moe/plan*.cc"),
    *(tables.ROOT / "kernels/common/gpu" / name for name in ("launch.cc", "triton.cc")),
]
KERNELS = {
    path: importlib.import_module(".".join(path.with_suffix("").parts)).KERNEL
    for path in (path.relative_to(tables.ROOT) for path in tables.ROOT.glob("kernels/fused_moe/**/*_kernel.py"))
}
VARIANTS = []  # each with its kernel; a cubin holds its place here


def _is_gluon(variant):
    return isinstance(variant["function"], triton.JITFunction)  # the others are interpreted


def _named_cubin(kernel, variant, arch):
    if _is_gluon(variant):  # which the interpreter cannot run, so sm_80's kernel takes its place
        twins = (twin for twin in kernel.variants_for(89) if kernel.key_of(twin) == kernel.key_of(variant))
        variant = next(twins, variant)
        if "out_type" in kernel.arguments and not _is_gluon(variant):
            variant = variant | {"function": WithOutType(variant["function"])}
    VARIANTS.append((kernel, variant))
    return Cubin(arch, max(arch, 89), variant, b"%d\0" % len(VARIANTS), 1, 0, [])


def build(folder):
    tables.render_headers(folder)
    launchers = []
    for path, kernel in KERNELS.items():
        stem = folder / path.with_suffix("")
        tables.write_if_changed(stem.with_suffix(".h"), render_header(kernel))
        cubins = compile_kernel(kernel, [80, 90], _named_cubin)
        write_source(kernel, stem, [cubin for cubin in cubins if not _is_gluon(cubin.variant)])
        launchers.append(stem.with_suffix(".cc"))
    cuda_header = Path(triton.__file__).parent / "backends/nvidia/include"
    command = [*shlex.split(find_cxx()), "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"]
    command += [f"-I{tables.ROOT}", f"-I{folder}", "-isystem", cuda_header]
    objects = {source: folder / f"{source.stem}.o" for source in [*SOURCES, *launchers]}
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda source: subprocess.run([*command, "-c", source, "-o", objects[source]], check=True), objects
            )
        )
    subprocess.run([*command, "-shared", "-Wl,-z,defs", *objects.values(), "-o", folder / "host.so"], check=True)
    return folder / "host.so"
