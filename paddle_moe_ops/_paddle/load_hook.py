"""Guards paddle.distributed.load_state_dict, which fills tensors in place and so passes by a layer's checks.

It skips what the model lacks. Weights of another format then fail at their first use, but nothing would tell that a w2
has lost its smooth_scale. This wraps the public name: the steps inside differ in every version of Paddle.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import paddle


@functools.cache
def guard_smooth_scale() -> None:
    load = paddle.distributed.load_state_dict

    @functools.wraps(load)
    def check_and_load(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(load).bind(*arguments, **keywords).arguments
        wanted = set(_flat_keys(given["state_dict"]))
        for key in _saved_keys(given["path"], given.get("unique_id")):
            if key.endswith("smooth_scale") and key not in wanted and key.removesuffix("smooth_scale") + "w2" in wanted:
                raise ValueError(
                    f"the checkpoint holds {key}, which its w2 needs, but the layer has none and load_state_dict would "
                    "skip it; first give the layer one, with quantize(format, calibration) on any tokens"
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
