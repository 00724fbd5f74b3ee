"""Renders a kernel's launcher from the op templates."""

import re
from pathlib import Path

from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

from kernels.codegen.compiler import Cubin
from kernels.codegen.declaration import Argument, Constant, Kernel
from kernels.codegen.tables import TEMPLATES

_DTYPES = {"fp32": "DType::kFloat32", "fp16": "DType::kFloat16", "bf16": "DType::kBFloat16"}
_SCALARS = {"i32": "int32_t", "i64": "int64_t", "fp32": "float"}


def _field_type(argument: Argument) -> str:
    if argument.block:
        return f"triton::TensorView<{len(argument.block)}>"
    # Integers are given wide and checked against the kernel's width at launch.
    return "const void*" if argument.pointer else "float" if argument.element == "fp32" else "int64_t"


def _constant_type(value: Constant) -> str:
    return "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "DType"


def _literal(value: Constant) -> str:
    return _DTYPES[value] if isinstance(value, str) else str(value).lower()


TEMPLATES.filters |= {
    "field_type": _field_type,
    "scalar_type": _SCALARS.get,
    "constant_type": _constant_type,
    "literal": _literal,
    "tensor_map_dtype": TMA_DTYPE_DEVICE_TO_HOST.get,
}


def render_header(kernel: Kernel) -> str:
    return TEMPLATES.get_template("kernels/codegen/templates/launcher_header.jinja").render(kernel=kernel)


def render_source(kernel: Kernel, header: Path, images: dict[Path, Cubin]) -> str:
    """The launcher's definition; it embeds each file of `images` when it is assembled."""
    grid_constants = sorted(set(re.findall(r"\b[A-Z][A-Z0-9_]+\b", " ".join(kernel.grid))))
    template = TEMPLATES.get_template("kernels/codegen/templates/launcher_source.jinja")
    return template.render(kernel=kernel, header=header, images=images, grid_constants=grid_constants)
