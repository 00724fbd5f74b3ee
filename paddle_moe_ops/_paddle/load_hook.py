"""Guards paddle.distributed.load_state_dict, which fills tensors in place and so passes by a layer's checks.

It skips what the model lacks. Weights of another format then fail at their first use, but nothing would tell that a w2
has lost its smooth_scale, or a w1 its row_order. This wraps the public name: the steps inside differ in every version.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import paddle

# The weight that needs each, and how a layer gets one.
_COMPANIONS = {
    "smooth_scale": ("w2", "quantize(format, calibration) on any tokens"),
    "row_order": ("w1", "from_pretrained on the checkpoint that it came from"),
}


@functools.cache
def guard_companions() -> None:
    load = paddle.distributed.load_state_dict

    @functools.wraps(load)
    def check_and_load(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(load).bind(*arguments, **keywords).arguments
        wanted = set(_flat_keys(given["state_dict"]))
        for key in _saved_keys(given["path"], given.get("unique_id")):
            for name, (weight, remedy) in _COMPANIONS.items():
                if key.endswith(name) and key not in wanted and key.removesuffix(name) + weight in wanted:
                    raise ValueError(
                        f"the checkpoint holds {key}, which its {weight} needs, but the layer has none and "
                        f"load_state_dict would skip it; first give the layer one, with {remedy}"
                    )
        return load(*arguments, **keywords)

    paddle.distributed.load_state_dict = check_and_load


def _flat_keys(state: Mapping[Any, Any], prefix: str = "") -> Iterator[str]:
    for key, value in state.items():
        yield from _flat_keys(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [f"{prefix}{key}"]


def _saved_keys(folder: str, unique_id: int | None) -> list[str]:
    """Of the save with this number, or else of the latest."""
    files = {int(file.stem): file for file in Path(folder).glob("*.metadata") if file.stem.isdigit()}
    file = files.get(max(files, default=0) if unique_id is None else unique_id)
    return list(paddle.load(str(file)).state_dict_metadata) if file else []
