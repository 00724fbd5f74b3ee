"""Puts each format together from its rows and the module that they name."""

import importlib.util
from collections.abc import Sequence

from paddle_moe_ops.formats.base import Format
from paddle_moe_ops.formats.table import STORED_FORMATS, StoredFormat


def formats_of(table: Sequence[StoredFormat]) -> dict[str, Format]:
    formats = {}
    for name, decoder in dict.fromkeys((row.name, row.decoder) for row in table):
        module = f"{__package__}.{decoder}"
        if name in formats:
            raise ValueError(f"the rows of {name} name different decoders, but must share one")
        if not importlib.util.find_spec(module):
            raise ModuleNotFoundError(f"{name} has a row in the table of formats but no module {module}")
        formats[name] = importlib.import_module(module).FORMAT([row for row in table if row.name == name])
    return formats


FORMATS = formats_of(STORED_FORMATS)


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r} but must be one of {', '.join(FORMATS)}")
    return FORMATS[name]
