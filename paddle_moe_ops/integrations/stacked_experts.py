"""Experts held as `fused_moe` takes them, which still save and load under the keys and layouts that they came from."""

from collections.abc import Mapping
from typing import Any

import paddle

from paddle_moe_ops._paddle.dtypes import dtype_name
from paddle_moe_ops._paddle.stack import in_trainers_flex_checkpoint
from paddle_moe_ops._paddle.state import SavesEntries
from paddle_moe_ops._paddle.tracing import eager_under_sot
from paddle_moe_ops.integrations.state_entries import Entry, Parts, Source
from paddle_moe_ops.integrations.trainer import check_running_trainer
from paddle_moe_ops.nn.experts import Experts
from paddle_moe_ops.ops.activations import Activation


class StackedProjection(paddle.nn.Layer):
    """Keeps a Linear's name, so that LoRAModel refuses to adapt it where it would otherwise silently find nothing."""

    def __str__(self) -> str:  # LoRAModel's error quotes this
        return "pmo.patch has stacked the routed experts, so leave them out of target_modules: a stacked projection "


class StackedExperts(SavesEntries, Experts):
    """Its parameters are w1 and w2, and w1_bias and w2_bias where there are any. Trainers look for "bias" in names."""

    def __init__(
        self,
        stacks: Mapping[str, paddle.Tensor],
        sources: Mapping[str, Source],
        activation: str | Activation,
        dense_weights: bool,
    ) -> None:
        """With `dense_weights`, forward gets a weight for every expert, not only for the chosen ones."""
        experts, width, hidden = stacks["w2"].shape
        super().__init__(hidden, width, experts, activation, True, dtype_name(stacks["w2"]))
        self.sources, self.dense_weights = dict(sources), dense_weights
        self.w1_bias = self.w2_bias = None
        self.parts: dict[str, Parts] = {}  # of the parameters that are not one original tensor
        for name, stack in stacks.items():
            stack.name = paddle.utils.unique_name.generate(f"{self.full_name()}.{name}")
            setattr(self, name, stack)
            if own := {key: source for key, source in sources.items() if source.parameter == name and not source.whole}:
                self.parts[name] = Parts(own)
        for number, projection, _ in (key.split(".") for key in sources if key.endswith(".weight")):
            if not hasattr(self, number):
                self.add_sublayer(number, paddle.nn.Layer())
            getattr(self, number).add_sublayer(projection, StackedProjection())

    @property
    def b1(self) -> paddle.Tensor | None:
        return self.w1_bias

    @property
    def b2(self) -> paddle.Tensor | None:
        return self.w2_bias

    def __repr__(self) -> str:
        return f"StackedExperts(w1={self.w1.shape}, w2={self.w2.shape}, activation={self.activation})"

    def forward(
        self, hidden_states: paddle.Tensor, router_indices: paddle.Tensor, routing_weights: paddle.Tensor
    ) -> paddle.Tensor:
        if self.parts:
            self._settle()
        if self.dense_weights:
            routing_weights = routing_weights.astype("float32").take_along_axis(router_indices.detach(), -1, False)
        tokens = hidden_states.reshape([-1, hidden_states.shape[-1]])
        return self.run_experts(tokens, routing_weights, router_indices).reshape(hidden_states.shape)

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
        entries = {}
        for key, source in self.sources.items():
            stacked = getattr(self, source.parameter)
            entries[key] = stacked if source.whole else Entry(stacked, self.parts[source.parameter], key)
        return entries
