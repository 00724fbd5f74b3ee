"""A row of a table reaches C++ and Triton, and one that no decoder handles fails the build."""

import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from builder.toolchain import find_cxx
from kernels.codegen import tables

WINT4 = next(row for row in tables.formats.STORED_FORMATS if row.key == "Wint4Scales16")
UNHANDLED = [dict(scale_bits=64), dict(zero_point_bits=4), dict(record_scale_bits=32), dict(rotation=64)]


def compile_with(monkeypatch, folder, source, **changes):
    """What the compiler says of a source, with one more row in the table."""
    rows = (*tables.formats.STORED_FORMATS, replace(WINT4, id=30, key="New", **changes))
    monkeypatch.setattr(tables.formats, "STORED_FORMATS", rows)
    tables.render_headers(folder)
    command = [*shlex.split(find_cxx()), "-std=c++17", "-fsyntax-only", "-DPMO_ISA=portable", f"-I{folder}", "-I."]
    return subprocess.run(
        [*command, "-xc++", "-"], input=source, cwd=tables.ROOT, capture_output=True, text=True
    ).stderr


def test_a_row_states_its_sizes(monkeypatch, tmp_path):
    source = """#include "kernels/formats/layout.h"
        using namespace pmo;
        static_assert(RowOf(Format::kNew).tail_bytes == 4 * 20 * 32 / 8 && RowOf(Format::kNew).rotation == 64);
        static_assert(QuantizedLayout(Format::kNew, 256, 32).expert_bytes == 128 + 4 * (1024 + 320) + 128);
        static_assert(!RowOf(Format(31)).name);"""
    changes = dict(scale_bits=64, zero_point_bits=16, rotation=64)
    assert compile_with(monkeypatch, tmp_path, source, **changes) == ""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(decoder="missing"), "kernels/formats/missing/decode.h: No such file"),
        *((changes, "integers cannot decode New") for changes in UNHANDLED),
    ],
)
def test_a_row_with_no_cpu_decoder_fails_the_build(monkeypatch, tmp_path, changes, message):
    assert message in compile_with(monkeypatch, tmp_path, '#include "kernels/formats/decoders.h"', **changes)


def test_a_row_with_no_triton_decoder_fails_the_build():
    script = f"""
from dataclasses import replace
from kernels.formats.decoders import ROWS, find_decoder
for changes in {[dict(decoder="missing"), *UNHANDLED]}:
    try:
        find_decoder(replace(ROWS[{WINT4.id}], key="New", **changes))
    except (ImportError, ValueError) as error:
        print(error)
"""  # in another process, since this one may import Triton only as an interpreter
    lines = subprocess.check_output([sys.executable, "-c", script], cwd=tables.ROOT, text=True).splitlines()
    assert lines == ["No module named 'kernels.formats.missing'", *["integers cannot decode New"] * len(UNHANDLED)]
