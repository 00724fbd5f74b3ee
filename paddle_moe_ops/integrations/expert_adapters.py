"""LoRAModel's adapters on stacked experts.

Its layers stay in the model with their own parameters, so that it freezes, saves and disables them as ever, and an
optimiser's state suits an unpatched model too. They lose their base weights and are never called: the op gets a stack
of their factors.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import paddle

from paddle_moe_ops._paddle.amp import no_auto_cast
from paddle_moe_ops._paddle.dtypes import widened
from paddle_moe_ops._paddle.private import ShapeOnly, watch_replacements
from paddle_moe_ops._paddle.stack import running_lora_config
from paddle_moe_ops._paddle.tracing import eager_under_sot
from paddle_moe_ops.integrations.adapter_checks import STACKED_KEYS, check_adapters
from paddle_moe_ops.integrations.paddleformers_experts import Form
from paddle_moe_ops.integrations.recognition import UnsupportedError
from paddle_moe_ops.integrations.state_entries import halves

Pair = tuple[paddle.Tensor, paddle.Tensor]  # A and B


class StackedProjection(paddle.nn.Linear):
    """Stands where an expert's Linear was, so that LoRAModel finds and adapts it."""

    def __init__(self, weight: ShapeOnly) -> None:
        paddle.nn.Layer.__init__(self)
        self.__dict__.update(weight=weight, bias=None, name=None)

    def forward(self, *arguments: Any) -> None:
        raise RuntimeError("pmo.patch has stacked the experts, so one of their projections cannot run by itself")


class ExpertAdapters:
    """`layers` holds a LoRALinear under a name such as "3.down_proj", or one LoRAMoeExperts under ""."""

    def __init__(self, experts: Any, form: Form) -> None:
        self.layers: dict[str, paddle.nn.Layer] = {}
        self._experts, self._sources = experts, form.sources
        self._weights: dict[str, ShapeOnly] = {}  # by the original keys
        self._runs: dict[str, dict[str, list[str]]] = {"w1": {}, "w2": {}}  # each projection's keys, by expert
        for stack, runs in self._runs.items():
            keys = [key for key, source in form.sources.items() if source.parameter == stack]
            for key, original in zip(keys, form.originals[stack], strict=True):
                self._weights[key] = ShapeOnly(original.shape, original.dtype)
                runs.setdefault(key.split(".", 1)[-1], []).append(key)
        self.stacked = STACKED_KEYS[0] in self._weights
        if self.stacked:
            self._pose_as_moe_experts(form.adapters)
        else:
            self._pose_as_mlp_list(form.adapters)

    def _pose_as_moe_experts(self, adapters: Mapping[str, paddle.nn.Layer]) -> None:
        vars(self._experts).update(self._weights, act_fn=None)  # what LoRAMoeExperts reads
        if adapters:
            self._experts.add_sublayer("adapted", self._take("", adapters[""]))
        watch_replacements(self._experts, self._replace_adapted)

    def _pose_as_mlp_list(self, adapters: Mapping[str, paddle.nn.Layer]) -> None:
        for number in map(str, range(self._experts.num_experts)):
            mlp = self._experts.add_sublayer(number, paddle.nn.Layer())
            for projection in (key.removesuffix(".weight") for runs in self._runs.values() for key in runs):
                name = f"{number}.{projection}"
                layer = self._take(name, adapters[name]) if name in adapters else self._stand_in(name)
                mlp.add_sublayer(projection, layer)
            watch_replacements(mlp, partial(self._replace_projection, number))

    def replace_experts(self, attribute: str, name: str, layer: paddle.nn.Layer) -> paddle.nn.Layer:
        """For the parent, which holds the experts as `attribute`. They stay, and take their wrapper in."""
        if name != attribute or not isinstance(getattr(layer, STACKED_KEYS[0], None), ShapeOnly):
            return layer
        if layer is not self._experts:
            self._experts.add_sublayer("adapted", self._replace_adapted("adapted", layer))
        return self._experts

    def _replace_adapted(self, name: str, layer: paddle.nn.Layer) -> paddle.nn.Layer:
        return self._take("", self._checked(layer))

    def _replace_projection(self, number: str, projection: str, layer: paddle.nn.Layer) -> paddle.nn.Layer:
        name = f"{number}.{projection}"
        if type(layer) is paddle.nn.Linear and isinstance(layer.weight, ShapeOnly):  # from restore_original_model
            self.layers.pop(name, None)
            return self._stand_in(name)
        return self._take(name, self._checked(layer))

    def _stand_in(self, name: str) -> StackedProjection:
        return StackedProjection(self._weights[f"{name}.weight"])

    def _checked(self, layer: paddle.nn.Layer) -> paddle.nn.Layer:
        peers = [] if self.stacked else [*self.layers.values()][:1]
        try:
            check_adapters([layer, *peers], self._sources, running_lora_config("get_lora_model"))
        except UnsupportedError as error:
            raise ValueError(f"cannot adapt experts that pmo.patch has stacked: {error}") from None
        return layer

    def _take(self, name: str, layer: paddle.nn.Layer) -> paddle.nn.Layer:
        bases = {"weight": self._weights[f"{name}.weight"], "bias": None} if name else self._weights
        for attribute in bases:
            delattr(layer, attribute)
        vars(layer).update(bases, merge=partial(self._fold, name, True), unmerge=partial(self._fold, name, False))
        self.layers[name] = layer
        return layer

    def _pairs(self, name: str) -> dict[str, Pair]:
        """One layer's, by the keys of their base weights."""
        layer = self.layers[name]
        if name:
            return {f"{name}.weight": (layer.lora_A, layer.lora_B)}
        return {key: (getattr(layer, f"{key}_lora_A"), getattr(layer, f"{key}_lora_B")) for key in STACKED_KEYS}

    def entries(self) -> dict[str, paddle.Tensor]:
        """As an unpatched model's state_dict has them."""
        entries: dict[str, paddle.Tensor] = {}
        for name in self.layers:
            for key, (a, b) in self._pairs(name).items():
                stem = f"{name}.lora_" if name else f"{key}_lora_"
                entries |= {f"{stem}A": a, f"{stem}B": b}
        return entries

    @eager_under_sot
    def factors(self) -> tuple[Any, ...] | None:
        """The fields of a `LoRA`, or None if every adapter is merged or disabled."""
        active = [name for name, layer in self.layers.items() if not (layer.disable_lora or layer.merged)]
        if not active:
            return None
        pairs = {key: pair for name in active for key, pair in self._pairs(name).items()}
        with no_auto_cast():
            w1, w2 = ([self._stack(keys, pairs) for keys in runs.values()] for runs in self._runs.values())
            return *_side_by_side(w1), *_side_by_side(w2), float(self.layers[active[0]].scaling)

    def _stack(self, keys: Sequence[str], pairs: Mapping[str, Pair]) -> Pair:
        """One projection's, with zeros for an expert that has none."""
        if self.stacked:
            a, b = pairs[keys[0]]
            return a, halves(widened(b)) if self._sources[keys[0]].interleaved else b
        if not all(key in pairs for key in keys):
            (inputs, outputs), (like, _) = self._weights[keys[0]].shape, next(iter(pairs.values()))
            zeros = (
                paddle.zeros([inputs, like.shape[1]], like.dtype),
                paddle.zeros([like.shape[1], outputs], like.dtype),
            )
            pairs = {key: pairs.get(key, zeros) for key in keys}
        return paddle.stack([pairs[key][0] for key in keys]), paddle.stack([pairs[key][1] for key in keys])

    def _fold(self, name: str, merged: bool) -> None:
        """A layer's merge and unmerge."""
        layer, experts = self.layers[name], self._experts
        if layer.merged == merged:
            return
        if experts.quantized:
            raise ValueError(
                "the experts are quantised, and rounding to their levels would lose most of an adapter's small update; "
                "keep the adapters, or merge them into the original model and quantise that"
            )
        for key, (a, b) in self._pairs(name).items():
            source = self._sources[key]
            stack = getattr(experts, source.parameter)
            with paddle.no_grad(), no_auto_cast():
                update = widened(a) @ widened(b) * (layer.scaling if merged else -layer.scaling)
                source.write(stack, (widened(source.read(stack)[0].to(stack.place)) + update).astype(stack.dtype))
        layer.merged = merged


def _side_by_side(pairs: Sequence[Pair]) -> Pair:
    """Separate adapters for gate and up are one of twice the rank, whose B is block-diagonal."""
    if len(pairs) == 1:
        return pairs[0]
    (gate_a, gate_b), (up_a, up_b) = pairs
    zeros = paddle.zeros(gate_b.shape, gate_b.dtype)
    rows = paddle.concat([gate_b, zeros], -1), paddle.concat([zeros, up_b], -1)
    return paddle.concat([gate_a, up_a], -1), paddle.concat(rows, -2)
