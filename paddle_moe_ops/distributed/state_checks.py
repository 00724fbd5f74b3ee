"""What `set_state_dicts` checks before it changes anything."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops.distributed.pieces import Stack
from paddle_moe_ops.formats import QuantizedWeight
from paddle_moe_ops.nn import MoE
from paddle_moe_ops.nn.axes import Share
from paddle_moe_ops.nn.stored import require_fit


class Agreement:
    """Compares state_dicts where they overlap, by checksums, and whichever part of them this rank wants."""

    def __init__(self) -> None:
        self._experts: dict[tuple[str, int], dict[range, int]] = defaultdict(dict)  # a checksum for a run of channels
        self._whole: dict[str, set[int]] = defaultdict(set)

    def add_share(self, key: str, stack: Stack, held: Share) -> None:
        data = stack.data if isinstance(stack, QuantizedWeight) else stack
        for index, expert in enumerate(held.experts):
            runs, checksum = self._experts[key, expert], _checksum(host.expert_array(data, index))
            runs.setdefault(held.channels, checksum)
            overlapping = [run for run in runs if run.start < held.channels.stop and held.channels.start < run.stop]
            if len(overlapping) > 1 or runs[held.channels] != checksum:
                raise ValueError(
                    f"the state_dicts hold two versions of expert {expert} in {key}; give those of one group, from "
                    "one checkpoint"
                )

    def add_whole(self, key: str, value: Any) -> None:
        host.require_array(value, key)
        self._whole[key].add(_checksum(host.as_array(value)))

    def warn(self) -> None:
        """No refusal, since ranks may have drifted apart in training, and their checkpoint must still open."""
        if keys := [key for key, checksums in self._whole.items() if len(checksums) > 1]:
            warnings.warn(f"the state_dicts differ in {', '.join(keys)}; those of the first are loaded", stacklevel=3)


def require_others_fit(model: paddle.nn.Layer, layers: Mapping[str, MoE], state: Mapping[str, Any]) -> None:
    """MoE layers check their own tensors. Of the others, Paddle skips one of another shape, and stops at a dtype."""
    checked = {prefix + name for prefix, layer in layers.items() for name in layer.state_dict()}
    for key, tensor in model.state_dict().items():
        if key in state and key not in checked:
            host.require_array(state[key], key)
            require_fit(key, state[key], tensor.shape, dtype_name(tensor))


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
