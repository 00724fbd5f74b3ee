"""Prints how each small tile's compiled code loads its operands. A script, since tests may have Triton interpret."""

import json
import subprocess
import sys
import tempfile

from triton import knobs

from kernels.codegen.compiler import compile_variant
from kernels.fused_moe.triton import product_kernel, up_kernel


def loads(kernel, variant, arch):
    cubin = compile_variant(kernel, variant, arch)
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin.image)
        file.flush()
        code = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    stage_bytes = 2 * variant["BLOCK_K"] * (variant["BLOCK_M"] + variant["BLOCK_N"])
    return {
        "asynchronous": code.count("LDGSTS"),
        "through_registers": code.count("LDG.E.128"),
        "stages": cubin.shared_bytes / stage_bytes,
        "last_arch": cubin.last_arch,
    }


if __name__ == "__main__":
    arch, wanted = int(sys.argv[1]), {"DTYPE": "bf16", "FORMAT": 0, "ALIGNED": True, "GATED": True, "TRANSPOSED": False}
    for kernel in (up_kernel.KERNEL, product_kernel.KERNEL):
        for variant in kernel.variants_for(arch):
            if variant["BLOCK_M"] <= 64 and all(variant.get(name, value) == value for name, value in wanted.items()):
                print(json.dumps(loads(kernel, variant, arch)))
