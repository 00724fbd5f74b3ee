"""Builds one share of a layer's tensor from other shares, without changing any value."""

from functools import partial
from typing import TypeAlias

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops.formats import FORMATS, QuantizedWeight, assemble
from paddle_moe_ops.nn.axes import AXES, Share
from paddle_moe_ops.nn.experts import Experts

Stack: TypeAlias = paddle.Tensor | np.ndarray | QuantizedWeight  # with a leading expert axis
_Piece: TypeAlias = dict[str, np.ndarray]  # of one expert: its packed arrays, or its "values"


class Pieces:
    """Collects the wanted share of the tensor `name`, which is one of `AXES`."""

    def __init__(self, layer: Experts, name: str, wanted: Share) -> None:
        axes = AXES[name].names[1:]  # of one expert
        self._name, self._hidden, self.shape = name, layer.hidden_size, partial(layer.expert_shape, name)
        self._halves = 2 if layer.gated and AXES[name].halves else 1
        # A tensor with no channel axis is whole in every share. Its last axis stands in for one.
        self._axis = axes.index("channel") if "channel" in axes else -1
        self._all_channels = None if "channel" in axes else range(self.shape()[-1])
        self._wanted = self._with_own_channels(wanted)
        self._kind: tuple[str, str] | None = None  # a format and its k_order, or a dtype and ""
        # For each expert and run of channels, a piece of each half.
        self._found: dict[int, dict[range, list[_Piece]]] = {expert: {} for expert in wanted.experts}

    def add(self, stack: Stack, held: Share) -> None:
        """Keep a copy of what `stack`, which is the share `held`, has of the wanted one."""
        if list(stack.shape) != self.shape(held):
            raise ValueError(f"{self._name} has shape {list(stack.shape)} but must have shape {self.shape(held)}")
        if isinstance(stack, QuantizedWeight):
            kind = stack.format, stack.k_order
        else:
            kind = host.numpy_type(stack.dtype).name, ""
        if self._kind not in (None, kind):
            raise ValueError(f"{self._name} is {self._kind} in one state_dict and {kind} in another")
        self._kind, held = kind, self._with_own_channels(held)

        experts, channels = map(_common, held, self._wanted)
        starts = [half * len(held.channels) + channels.start - held.channels.start for half in range(self._halves)]
        runs = [range(start, start + len(channels)) for start in starts]
        for expert in experts if channels else ():
            if channels not in self._found[expert]:
                self._found[expert][channels] = self._cut(stack, expert - held.experts.start, runs)

    def result(self, place: host.Place) -> paddle.Tensor | QuantizedWeight:
        """It gives up the pieces as it goes."""
        assert self._kind
        (format, k_order), shape, experts = self._kind, self.shape(self._wanted), self._wanted.experts
        if format in FORMATS:
            return assemble(FORMATS[format], shape, k_order, place, lambda local: self._joined(experts[local]))
        tensor, values = host.zeros(shape, host.numpy_type(format))
        for target, expert in zip(values, experts, strict=True):
            target[...] = self._joined(expert)["values"]
        return host.moved(tensor, place)

    def _with_own_channels(self, share: Share) -> Share:
        return share._replace(channels=self._all_channels or share.channels)

    def _cut(self, stack: Stack, expert: int, runs: list[range]) -> list[_Piece]:
        if not isinstance(stack, QuantizedWeight):
            return [{"values": host.expert_array(stack, expert).take(run, self._axis)} for run in runs]
        packed, hidden = stack.packed_expert(expert), range(self._hidden)
        if len(runs[0]) == len(self._wanted.channels) and stack.shape[1:] == self.shape(self._wanted)[1:]:
            return [{name: array.copy() for name, array in packed.items()}]
        cut = FORMATS[stack.format].cut
        return [cut(packed, run, [hidden]) if self._axis == 0 else cut(packed, hidden, [run]) for run in runs]

    def _joined(self, expert: int) -> _Piece:
        found = self._found.pop(expert)
        runs = sorted(found, key=lambda run: run.start)
        if [channel for run in runs for channel in run] != list(self._wanted.channels):
            raise ValueError(
                f"the state_dicts have {'channels ' + str(runs) if runs else 'nothing'} of expert {expert} in "
                f"{self._name} but must have {self._wanted.channels}; give those of all the ranks of one group"
            )
        pieces = [piece for half in zip(*map(found.__getitem__, runs), strict=True) for piece in half]
        if len(pieces) == 1:
            return pieces[0]
        assert self._kind
        if format := FORMATS.get(self._kind[0]):
            return format.join_rows(pieces) if self._axis == 0 else format.join_columns(pieces)
        return {"values": np.concatenate([piece["values"] for piece in pieces], self._axis)}


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
