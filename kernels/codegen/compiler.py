"""Turns one variant of a declared kernel into a cubin. Needs no GPU."""

from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from kernels.codegen.declaration import COMPILER_OPTIONS, Kernel, Variant

WARP_SIZE = 32
# The shared memory that one block may have. The other architectures are the consumer ones, with the least.
SHARED_BYTES = {80: 163 * 1024, 87: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024, 103: 227 * 1024}
LEAST_SHARED_BYTES = 99 * 1024


@dataclass(frozen=True)
class Cubin:
    arch: int
    variant: Variant
    image: bytes
    threads: int
    shared_bytes: int
    tensor_maps: list[dict[str, Any]]  # how Triton wants each descriptor encoded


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
    return (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, hints)


def compile_variant(kernel: Kernel, variant: Variant, arch: int) -> Cubin:
    """Compile, with fewer pipeline stages than declared if they do not fit this architecture's shared memory."""
    options = {**kernel.options, **{name: variant[name] for name in COMPILER_OPTIONS if name in variant}}
    for stages in range(int(options.get("num_stages", 1)), 0, -1):
        compiled = triton.compile(
            _source(kernel, variant), GPUTarget("cuda", arch, WARP_SIZE), options | {"num_stages": stages}
        )
        facts = compiled.metadata
        if facts.global_scratch_size:
            raise ValueError(f"{kernel.name} {variant} wants global scratch, which launchers do not supply")
        if facts.shared <= SHARED_BYTES.get(arch, LEAST_SHARED_BYTES):
            threads = facts.num_warps * WARP_SIZE
            return Cubin(arch, variant, compiled.asm["cubin"], threads, facts.shared, facts.tensordesc_meta or [])
    raise ValueError(f"{kernel.name} {variant} needs {facts.shared} bytes of shared memory, too much for sm_{arch}")
