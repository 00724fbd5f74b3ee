"""The package's tables, for Triton; and, run as a program, the C++ headers that are rendered from them."""

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import Any

import jinja2

ROOT = Path(__file__).resolve().parents[2]


def _load(path: str) -> Any:
    """By its path: importing the package would need the library that is being built."""
    spec = importlib.util.spec_from_file_location(f"table of {path}", ROOT / "paddle_moe_ops" / path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


formats, activations, signature = map(_load, ("formats/table.py", "ops/activations.py", "ops/signature.py"))
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(ROOT),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters["camel_case"] = lambda name: "".join(map(str.capitalize, name.split("_")))


def write_if_changed(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def render_headers(folder: Path) -> None:
    """kernels/a/b.h.jinja becomes kernels/a/b.h under `folder`."""
    for template in ROOT.glob("kernels/**/*.h.jinja"):
        name = template.relative_to(ROOT)
        text = TEMPLATES.get_template(str(name)).render(formats=formats, activations=activations, signature=signature)
        write_if_changed(folder / name.with_suffix(""), text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m kernels.codegen.tables", description=__doc__)
    parser.add_argument("--into", type=Path, required=True, help="the folder under which kernels/ is mirrored")
    render_headers(parser.parse_args().into)
