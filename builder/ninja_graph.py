"""Writes the ninja file. Sources under kernels/ are found by name:

*.cc          always, unless its name or its folder's starts with gpu: then only with CUDA
*.simd.cc     once per instruction set, in the namespace PMO_ISA (see kernels/common/cpu/isa.h)
*.h.jinja     headers that are rendered from the package's tables (see kernels/codegen/tables.py)
*.cu          only with CUDA
*_kernel.py   Triton kernels, only with CUDA; each becomes a header and a source (see kernels/codegen)
"""

import platform
import shlex
import sys
from pathlib import Path

from builder.cuda import CudaBuild
from builder.paddle_settings import PaddleSettings

ROOT = Path(__file__).resolve().parents[1]
_AVX2 = "-mavx2 -mfma -mf16c -mbmi2"
_X86_SETS = {"avx2": _AVX2, "avx512": f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"}
INSTRUCTION_SETS = {"portable": ""} | (_X86_SETS if platform.machine() == "x86_64" else {})


def _words(*words: object) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def _path(path: object) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _rules(paddle: PaddleSettings, cxx: str, cuda: CudaBuild | None, folder: Path) -> list[str]:
    common = ["-std=c++17", "-O3", "-DPADDLE_NO_PYTHON", f"-DPMO_PADDLE_MAJOR={paddle.version.split('.')[0]}"]
    common += ["-I.", f"-I{folder}", "-Ikernels/symbolic_shapes"]  # the last for its stand-in for glog
    host = ["-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wno-psabi"]
    includes = [*paddle.include_dirs, *(cuda.toolkit.include_dirs if cuda else [])]
    system = [word for include in includes for word in ("-isystem", include)]
    libraries = [*paddle.link_args, "-ldl"]
    compiled = ["  depfile = $out.d", "  deps = gcc", "  description = compiling $in"]
    tables = _words(sys.executable, "-m", "kernels.codegen.tables", "--into", folder)
    rules = [f"builddir = {_path(folder)}", "rule tables", f"  command = {tables}", "  restat = 1"]
    if cuda:
        common.append("-DPADDLE_WITH_CUDA")
        # Static, because Paddle may bring another version of the CUDA runtime.
        libraries += [*(f"-L{directory}" for directory in cuda.toolkit.library_dirs), "-lcudart_static", "-lrt"]
        targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in cuda.nvcc_archs]
        device = ["--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xfatbin=-compress-all"]
        nvcc = _words(cuda.toolkit.nvcc, *common, *targets, *device)
        render = _words(sys.executable, "-m", "kernels.codegen", "--into", folder, "--archs", *cuda.archs)
        rules += ["rule nvcc", f"  command = {nvcc} -MD -MF $out.d -c $in -o $out", *compiled]
        rules += ["rule triton", f"  command = {render} --depfile $depends --kernel $in", "  depfile = $depends"]
        rules += ["  restat = 1", "  description = compiling $in"]
    given = {word[:2] for word in shlex.split(cxx)}
    if "-O" in given:
        common.remove("-O3")
    compile_cxx = f"{cxx} {_words(*common, *host, *system)} $isa -MD -MF $out.d -c $in -o $out"
    strip = "" if "-g" in given else " -s"
    # With -z now, a symbol that this Paddle lacks is an error at import, not a crash at the first call.
    link = f"{cxx} -shared -pthread{strip} -Wl,-z,now -Wl,--exclude-libs,ALL $in -o $out {_words(*libraries)}"
    rules += ["rule cxx", f"  command = {compile_cxx}", *compiled]
    return [*rules, "rule link", f"  command = {link}", "  description = linking $out"]


def render(paddle: PaddleSettings, cxx: str, cuda: CudaBuild | None, folder: Path, library: Path) -> str:
    """Return a ninja file that, run in ROOT, keeps its products in `folder` and links `library`."""
    lines, objects, launchers = _rules(paddle, cxx, cuda, folder), [], []

    def sources(pattern: str) -> list[Path]:
        return sorted(path.relative_to(ROOT) for path in (ROOT / "kernels").rglob(pattern))

    # Rendering takes a moment and leaves unchanged headers alone, so it runs in every build.
    headers = " ".join(_path(folder / template.with_suffix("")) for template in sources("*.h.jinja"))
    lines += ["build always: phony", f"build {headers}: tables always"]

    def compile_one(rule: str, source: Path, name: object, after: str = "") -> None:
        objects.append(_path(folder / f"{name}.o"))
        lines.append(f"build {objects[-1]}: {rule} {_path(source)} || {headers} {after}")

    if cuda:
        for source in sources("*_kernel.py"):
            stem = folder / source.with_suffix("")
            launchers.append(_path(f"{stem}.h"))
            lines.append(f"build {_path(stem)}.cc {launchers[-1]}: triton {_path(source)}")
            lines.append(f"  depends = {_path(stem)}.d")
            compile_one("cxx", Path(f"{stem}.cc"), source)
        for source in sources("*.cu"):
            compile_one("nvcc", source, source)
    for source in sources("*.cc"):
        if source.name.endswith(".simd.cc"):
            for name, flags in INSTRUCTION_SETS.items():
                compile_one("cxx", source, f"{source}.{name}")
                lines.append(f"  isa = -DPMO_ISA={name} {flags}")
        elif not source.name.startswith("gpu") and source.parent.name != "gpu":
            compile_one("cxx", source, source)
        elif cuda:
            compile_one("cxx", source, source, after=" ".join(launchers))
    return "\n".join([*lines, f"build {_path(library)}: link {' '.join(objects)}", ""])
