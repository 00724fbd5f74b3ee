"""Turns one variant of a declared kernel into a cubin. Needs no GPU."""

import hashlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from kernels.codegen.declaration import COMPILER_OPTIONS, Kernel, Variant
from kernels.codegen.tables import ROOT

WARP_SIZE = 32
# The shared memory that one block may have. The other architectures are the consumer ones, with the least.
SHARED_BYTES = {80: 163 * 1024, 87: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024, 103: 227 * 1024}
LEAST_SHARED_BYTES = 99 * 1024
# These run the code of an earlier sm_8x, if it fits their shared memory. From sm_90 on, Triton's code is for one alone.
LATER_SM_8X = (86, 89)
# Line numbers, intermediate files and threads all slow the compiler, and the first are most of a cubin.
for _saving in ("TRITON_DISABLE_LINE_INFO", "TRITON_STORE_BINARY_ONLY", "MLIR_DISABLE_MULTITHREADING"):
    os.environ.setdefault(_saving, "1")


@dataclass(frozen=True)
class Cubin:
    arch: int
    last_arch: int  # the newest that it runs on
    variant: Variant
    image: bytes
    threads: int
    shared_bytes: int
    tensor_maps: list[dict[str, Any]]  # how Triton wants each descriptor encoded


def modules_read() -> list[Path]:
    """Those of ours that have been imported."""
    paths = (Path(getattr(module, "__file__", None) or "") for module in list(sys.modules.values()))
    ours = (ROOT / "kernels", ROOT / "paddle_moe_ops")
    return sorted({path for path in paths if any(map(path.is_relative_to, ours))})


def _source(kernel: Kernel, variant: Variant) -> ASTSource:
    function, arguments = variant["function"], {argument.name: argument for argument in kernel.parsed_arguments}
    taken = [name for name in function.arg_names if name in arguments]
    if taken != [name for name in arguments if name in taken]:
        raise ValueError(f"{function.__name__} must take its arguments in the order in which they are declared")
    signature, constants, hints = {}, {}, {}
    for position, name in enumerate(function.arg_names):
        if name in arguments:
            signature[name] = arguments[name].triton_type(variant)
            if (multiple := arguments[name].promised_multiple(variant)) > 1:
                hints[(position,)] = [["tt.divisibility", multiple]]
        else:
            signature[name], constants[name] = "constexpr", variant[name]
    source = (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, hints)
    # Triton's key for its cache would miss the tables, and the functions that are found through them.
    key = hashlib.sha256(b"".join([source.hash().encode(), *map(Path.read_bytes, modules_read())])).hexdigest()
    source.hash = lambda: key
    return source


def compile_variant(kernel: Kernel, variant: Variant, arch: int) -> Cubin:
    """Compile, with fewer pipeline stages than declared if they do not fit this architecture's shared memory."""
    options = {**kernel.options, **{name: variant[name] for name in COMPILER_OPTIONS if name in variant}}
    options["sanitize_overflow"] = False  # or Triton repeats all integer arithmetic for assertions that it then drops
    for stages in range(int(options.get("num_stages", 1)), 0, -1):
        compiled = triton.compile(
            _source(kernel, variant), GPUTarget("cuda", arch, WARP_SIZE), options | {"num_stages": stages}
        )
        facts = compiled.metadata
        if facts.global_scratch_size:
            raise ValueError(f"{kernel.name} {variant} wants global scratch, which launchers do not supply")
        if facts.shared <= SHARED_BYTES.get(arch, LEAST_SHARED_BYTES):
            last_arch = LATER_SM_8X[-1] if arch < 90 and facts.shared <= LEAST_SHARED_BYTES else arch
            threads, tensor_maps = facts.num_warps * WARP_SIZE, facts.tensordesc_meta or []
            return Cubin(arch, last_arch, variant, compiled.asm["cubin"], threads, facts.shared, tensor_maps)
    raise ValueError(f"{kernel.name} {variant} needs {facts.shared} bytes of shared memory, too much for sm_{arch}")


def compile_kernel(kernel: Kernel, archs: list[int], compile: Any = compile_variant) -> list[Cubin]:
    """Cubins, oldest first, for these architectures and for the later sm_8x. Each serves as many as it can."""
    cubins: list[Cubin] = []
    for arch in sorted({*archs, *(later for later in LATER_SM_8X if later > min(archs))}):
        served = {kernel.key_of(cubin.variant) for cubin in cubins if cubin.last_arch >= arch}
        cubins += [compile(kernel, one, arch) for one in kernel.variants_for(arch) if kernel.key_of(one) not in served]
    return cubins
