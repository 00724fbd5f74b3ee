"""Writes api.md from the docstrings: python -m docs.write_api"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle_moe_ops as pmo
from paddle_moe_ops.model import Decoder

INTRODUCTION = """# API reference

`pmo` is `paddle_moe_ops`. H is a token's width, I the width inside an expert, E the number of experts and k the experts
for each token. A *pair* is one token's choice of one expert. `python -m docs.write_api` writes this page from the
docstrings.
"""
MODULES = {"pmo": pmo, "pmo.nn": pmo.nn, "pmo.distributed": pmo.distributed, "pmo.compat": pmo.compat}
# The classes' other members serve the package itself.
METHODS = {
    pmo.nn.MoE: "forward from_pretrained from_weights quantize add_lora set_lora merge_lora expert_weights "
    "set_expert_weights choose_experts",
    pmo.QuantizedWeight: "from_packed to_packed dequantize packed_expert dequantize_expert to",
    Decoder: "forward new_cache generate stream add_lora save_adapter",
}


def _definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(thing)))).body[0]


def _signature(name: str, thing: Any) -> str:
    """As the source spells it, without annotations."""
    if inspect.isclass(thing) and "__init__" not in vars(thing):  # a record
        lines = textwrap.dedent(inspect.getsource(thing)).splitlines()
        fields = [lines[node.lineno - 1] for node in _definition(thing).body if isinstance(node, ast.AnnAssign)]
        return "\n".join([f"{name}(", *fields, ")"])
    arguments = _definition(thing.__init__ if inspect.isclass(thing) else thing).args
    arguments.args = [each for each in arguments.args if each.arg not in ("self", "cls")]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return textwrap.fill(f"{name}({ast.unparse(arguments)})", 110, subsequent_indent="    ")


def _markdown(docstring: str) -> Iterator[str]:
    for paragraph in docstring.split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading in ("Args:", "Attributes:", "Returns:", "Raises:"):
            yield f"**{heading.replace('Args', 'Arguments')}**"
            yield re.sub(r"^(\w+(?:, \w+)*): ", r"- `\1`: ", textwrap.dedent(body), flags=re.MULTILINE)
        else:
            yield paragraph


def _entry(level: str, name: str, thing: Any) -> Iterator[str]:
    yield f"{level} {name}"
    if thing is not Decoder:  # which only `load` makes
        yield f"```text\n{_signature(name, thing)}\n```"
    yield from _markdown(inspect.cleandoc(thing.__doc__))
    for method in METHODS.get(thing, "").split():
        yield from _entry("###", f"{thing.__name__}.{method}", getattr(thing, method))


def page() -> str:
    public = {
        f"{prefix}.{name}": getattr(module, name) for prefix, module in MODULES.items() for name in module.__all__
    }
    entries = {name: thing for name, thing in public.items() if callable(thing)} | {"Decoder": Decoder}
    paragraphs = [paragraph for name, thing in entries.items() for paragraph in _entry("##", name, thing)]
    return INTRODUCTION + "\n" + "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
