"""Experts held as `fused_moe` takes them, which still save and load under the keys and layouts that they came from."""

import functools
from collections.abc import Mapping
from typing import Any

import paddle

from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops._paddle.private import unallocated_parameter
from paddle_moe_ops._paddle.stack import in_trainers_flex_checkpoint, running_lora_config
from paddle_moe_ops._paddle.state import SavesEntries
from paddle_moe_ops._paddle.tracing import eager_under_sot
from paddle_moe_ops.integrations.adapter_checks import warn_of_missed_experts
from paddle_moe_ops.integrations.expert_adapters import ExpertAdapters
from paddle_moe_ops.integrations.paddleformers_experts import Form
from paddle_moe_ops.integrations.state_entries import Entry, Parts
from paddle_moe_ops.integrations.trainer import check_running_trainer
from paddle_moe_ops.nn.experts import Experts
from paddle_moe_ops.nn.matrices import Weight
from paddle_moe_ops.ops.fused_call import Options
from paddle_moe_ops.ops.fused_moe import LoRA
from paddle_moe_ops.ops.signature import Tensors


class StackedExperts(SavesEntries, Experts):
    """Its parameters are w1 and w2, and w1_bias and w2_bias where there are any. Trainers look for "bias" in names.

    A quantised w1 or w2 is in no state_dict: PaddleFormers has no key for it, and its checkpoint still holds it.
    """

    def __init__(self, form: Form, stored: Mapping[str, Weight] | None) -> None:
        """`stored` is for `adopt_experts`. With it, the original weights are never read."""
        experts, width, hidden = form.shapes["w2"]
        super().__init__(hidden, width, experts, form.activation, True, dtype_name(form.originals["w2"][0]))
        self.dense_weights = form.dense_weights
        self.w1_bias = self.w2_bias = None
        for name, shape in form.shapes.items():
            stack = form.stack(name) if stored is None else unallocated_parameter(shape, form.originals[name][0])
            stack.name = paddle.utils.unique_name.generate(f"{self.full_name()}.{name}")
            setattr(self, name, stack)
        if stored is not None:
            self.adopt_experts(stored)
        self.quantized = {name for name in form.shapes if dtype_name(getattr(self, name)) == "uint8"}
        self.sources = {key: source for key, source in form.sources.items() if source.parameter not in self.quantized}
        self.parts: dict[str, Parts] = {}  # of the parameters that are not one original tensor
        for name in form.shapes:
            if own := {key: each for key, each in self.sources.items() if each.parameter == name and not each.whole}:
                self.parts[name] = Parts(own)
        self.adapters = ExpertAdapters(self, form)

    @property
    def b1(self) -> paddle.Tensor | None:
        return self.w1_bias

    @property
    def b2(self) -> paddle.Tensor | None:
        return self.w2_bias

    def __repr__(self) -> str:
        weights = zip(("w1", "w2"), self.expert_weights(), strict=True)
        shown = (f"{name}={getattr(weight, 'format', self.dtype)}{list(weight.shape)}" for name, weight in weights)
        return f"StackedExperts({', '.join(shown)}, activation={self.activation})"

    def named_sublayers(self, prefix: str = "", *arguments: Any, **keywords: Any) -> Any:
        """LoRAModel looks for its targets here."""
        if (config := running_lora_config("get_lora_model")) and self.adapters.stacked and not self.adapters.layers:
            warn_of_missed_experts(prefix, config)
        return super().named_sublayers(prefix, *arguments, **keywords)

    def forward(
        self, hidden_states: paddle.Tensor, router_indices: paddle.Tensor, routing_weights: paddle.Tensor
    ) -> paddle.Tensor:
        if self.dense_weights:
            routing_weights = routing_weights.astype("float32").take_along_axis(router_indices.detach(), -1, False)
        tokens = hidden_states.reshape([-1, hidden_states.shape[-1]])
        return self.run_experts(tokens, routing_weights, router_indices).reshape(hidden_states.shape)

    def op_arguments(
        self, x: paddle.Tensor, weights: Any, ids: Any, adds_b2: bool = True, lora: LoRA | None = None
    ) -> tuple[Tensors, Options]:
        if self.parts:
            self._settle()
        factors: Any = self.adapters.factors() if self.adapters.layers else None
        return Experts.op_arguments(self, x, weights, ids, adds_b2, factors)  # to_static misreads super() here

    @eager_under_sot
    def _settle(self) -> None:
        """Take in what was done through state_dict(), and refuse training that would go wrong."""
        self._write_back()
        if not (self.training and paddle.is_grad_enabled()):
            return
        for name, parts in self.parts.items():
            for key, frozen in parts.requested.items():
                if frozen != getattr(self, name).stop_gradient:
                    raise ValueError(
                        f"experts.{key} is {'frozen' if frozen else 'trainable'} but other parts of experts.{name} are "
                        "not; pmo.patch has made them one parameter, so freeze all of them or none"
                    )
        if self._trained_stacks():
            check_running_trainer()

    def _trained_stacks(self) -> dict[str, paddle.Tensor]:
        return {name: getattr(self, name) for name in self.parts if not getattr(self, name).stop_gradient}

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """Trainer also gets the trained stacks, since it files optimiser state under a tensor of the same shape."""
        tensors = self.state_dict()
        for name, stack in (self._trained_stacks() if in_trainers_flex_checkpoint() else {}).items():
            for key in self.parts[name].sources:
                tensors[key].name = f"{stack.name}.{key}"
            tensors[name] = stack
        return dict(paddle.distributed.build_sharded_state_dict(tensors, prefix=structured_name_prefix))

    def _write_back(self) -> None:
        for parts in self.parts.values():
            parts.write_back()

    def _entries(self) -> dict[str, paddle.Tensor]:
        if self.quantized and running_lora_config("get_merge_state_dict"):
            raise ValueError("a merged state_dict would lack the quantised experts; merge into the original model")
        entries = {}
        for key, source in self.sources.items():
            stacked = getattr(self, source.parameter)
            entries[key] = stacked if source.whole else Entry(stacked, self.parts[source.parameter], key)
        return entries | self.adapters.entries()


def stacked_experts(form: Form, stored: Mapping[str, Weight] | None) -> StackedExperts:
    return (_derived_from(form.base) if form.base else StackedExperts)(form, stored)


@functools.cache
def _derived_from(base: type) -> type[StackedExperts]:
    """LoRAModel knows stacked experts by their base class."""
    return type(StackedExperts.__name__, (StackedExperts, base), {"__module__": __name__})
