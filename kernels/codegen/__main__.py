"""Compiles the KERNEL that a `*_kernel.py` file declares, and writes its launcher (.h and .cc) and cubins."""

import argparse
import hashlib
import importlib
from pathlib import Path

from kernels.codegen.compiler import Cubin, compile_kernel, modules_read
from kernels.codegen.declaration import Kernel
from kernels.codegen.render import render_header, render_source
from kernels.codegen.tables import ROOT, write_if_changed


def write_source(kernel: Kernel, stem: Path, cubins: list[Cubin]) -> None:
    stem.mkdir(exist_ok=True)
    for stale in stem.glob("*.cubin"):
        stale.unlink()
    # Named by content, so that the source changes, and is compiled again, whenever a cubin does.
    images = {
        stem / f"{number}-{hashlib.sha256(cubin.image).hexdigest()[:16]}.cubin": cubin
        for number, cubin in enumerate(cubins)
    }
    for path, cubin in images.items():
        path.write_bytes(cubin.image)
    write_if_changed(stem.with_suffix(".cc"), render_source(kernel, stem.with_suffix(".h"), images))


def _files_read() -> list[Path]:
    return [path.relative_to(ROOT) for path in [*modules_read(), *ROOT.glob("kernels/codegen/templates/*")]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kernels.codegen", description=__doc__)
    parser.add_argument("--kernel", type=Path, nargs="+", required=True, help="paths such as kernels/a/b_kernel.py")
    parser.add_argument("--into", type=Path, required=True, help="the folder under which those paths are mirrored")
    parser.add_argument("--archs", type=int, nargs="*", default=[], help="such as 80 90; without, only the header")
    parser.add_argument("--depfile", type=Path, help="where to list the files read, for ninja")
    options = parser.parse_args()
    for source in options.kernel:
        kernel = importlib.import_module(".".join(source.with_suffix("").parts)).KERNEL
        stem = options.into / source.with_suffix("")
        write_if_changed(stem.with_suffix(".h"), render_header(kernel))
        if options.archs:
            write_source(kernel, stem, compile_kernel(kernel, options.archs))
        if options.depfile:
            options.depfile.write_text(f"{stem}.cc: {' '.join(map(str, _files_read()))}\n")


if __name__ == "__main__":
    main()
