"""pmo.load_patched: a PaddleFormers model that never has experts of its own."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_moe_ops._paddle import host
from paddle_moe_ops._paddle.dtypes import FLOATS, dtype_name
from paddle_moe_ops._paddle.private import is_allocated
from paddle_moe_ops.integrations.paddleformers import Step, carry_out, plan
from paddle_moe_ops.integrations.unloaded import EXPERTS_APART


def load_patched(
    model_class: Any,
    checkpoint: str | os.PathLike[str],
    *,
    experts: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    k_order: str | None = None,
    **options: Any,
) -> paddle.nn.Layer:
    """`from_pretrained` and `patch` in one, with no memory for the class's own experts. Needs the `models` extra.

    Args:
        model_class: one of PaddleFormers', such as Ernie4_5_MoeForCausalLM.
        checkpoint: a folder, or a name on the Hugging Face hub: an original, converted or published checkpoint.
        experts: another checkpoint to take the routed experts from. Quantised ones stay packed in any case.
        revision: a commit, branch or tag of `checkpoint` on the hub.
        k_order: as in `load`.
        options: for `from_pretrained`, such as `dtype`.
    """
    # Imported here because they need optional packages.
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.integrations.float_copy import write_float_copy
    from paddle_moe_ops.integrations.stored_experts import StoredExperts

    is_layer = isinstance(model_class, type) and issubclass(model_class, paddle.nn.Layer)
    if not (is_layer and hasattr(model_class, "config_class")):
        raise TypeError(f"model_class is {model_class!r} but must be a model's class, such as Ernie4_5_MoeForCausalLM")
    source = Checkpoint(checkpoint, revision=revision)
    if experts is None and source.config.top.get(EXPERTS_APART):
        raise ValueError(f"{checkpoint} was saved without its quantised experts; pass their checkpoint as experts=")
    stored = StoredExperts(source if experts is None else Checkpoint(experts), k_order)
    steps: dict[str, Step] = {}

    def build_without_experts(self: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> None:
        with paddle.LazyGuard():
            model_class.__init__(self, *arguments, **keywords)
        steps.update(plan(self, stored))
        for step in steps.values():
            step.parent.add_sublayer(step.attribute, paddle.nn.Layer())
        _allocate_as_unloaded(self)

    # Under the same name, since PaddleFormers gives it to parameters and configs.
    without_experts: Any = type(model_class)(model_class.__name__, (model_class,), {"__init__": build_without_experts})
    with tempfile.TemporaryDirectory() as folder:
        write_float_copy(source, Path(folder))
        model = without_experts.from_pretrained(folder, **options)
    model.__class__ = model_class
    if missing := [name for name, parameter in model.named_parameters() if _is_unloaded(parameter)]:
        raise ValueError(
            f"PaddleFormers did not load {', '.join(missing[:3])} from {checkpoint}; check load_checkpoint_format and "
            "convert_from_hf"
        )
    carry_out(model, steps)
    return model


def _allocate_as_unloaded(model: paddle.nn.Layer) -> None:
    """With NaN: some of PaddleFormers' loaders pass over a tensor whose name they do not match."""
    for parameter in model.parameters():
        if dtype_name(parameter) in FLOATS:
            values = np.full(parameter.shape, np.nan, host.numpy_type(parameter.dtype))
            host.share_memory(parameter, host.as_tensor(values, paddle.get_device()))
        elif not is_allocated(parameter):
            parameter.initialize()


def _is_unloaded(parameter: paddle.Tensor) -> bool:
    """By its first value."""
    return dtype_name(parameter) in FLOATS and bool(np.isnan(host.expert_array(parameter.detach().reshape([-1]), 0)))
