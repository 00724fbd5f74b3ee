"""pmo.patch: puts our operators into a PaddleFormers model."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import paddle

from paddle_moe_ops._paddle.private import watch_replacements
from paddle_moe_ops.integrations import paddleformers_blocks as blocks
from paddle_moe_ops.integrations.adapter_checks import check_adapters, warn_of_missed_experts
from paddle_moe_ops.integrations.paddleformers_experts import Form, read_experts
from paddle_moe_ops.integrations.recognition import (
    OWN_FORWARD,
    UnsupportedError,
    forward_owner,
    paddleformers_classes,
    require,
)
from paddle_moe_ops.integrations.stacked_experts import StackedExperts, stacked_experts
from paddle_moe_ops.integrations.unloaded import require_loaded, save_experts_apart
from paddle_moe_ops.nn.matrices import Weight

if TYPE_CHECKING:
    from paddle_moe_ops.integrations.stored_experts import StoredExperts

# By a block's class: the class whose forward we restate, a check, and our forward.
_BLOCKS: dict[str, tuple[str, Callable[[paddle.nn.Layer], None], Callable[..., Any]]] = {
    "Qwen3MoeSparseMoeBlock": ("Qwen3MoeSparseMoeBlock", blocks.check_qwen3, blocks.qwen3_forward),
    "Ernie4_5_MoeSparseMoeBlock": ("MOEAllGatherLayerV2", blocks.check_ernie, blocks.ernie_forward),
}
_STACKED = {"MoeExperts", "LoRAMoeExperts"}


class Step(NamedTuple):
    """The replacement of the experts that `parent` holds as `attribute`."""

    kind: str  # the class of the block, or of the experts if their parent keeps its forward
    parent: paddle.nn.Layer
    attribute: str
    form: Form
    forward: Callable[..., Any] | None
    read: Callable[[], Mapping[str, Weight]] | None  # if they come from a checkpoint


def patch(
    model: paddle.nn.Layer,
    experts: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    k_order: str | None = None,
) -> dict[str, str]:
    """Make a PaddleFormers model run its Qwen3-MoE and ERNIE-4.5 blocks, and any MoeExperts, on our operators.

    Call it after loading the weights and before creating the optimiser. `state_dict` keeps its keys, but for those of
    quantised experts.

    Args:
        model: it may be a LoRAModel, or be wrapped in one later.
        experts: a folder or a name on the Hugging Face hub, whose routed experts replace the model's. Quantised ones
            stay packed. Needs the `models` extra.
        revision, k_order: those of `experts`, as in `load`.

    Returns:
        The name and class of each layer that was replaced.

    Raises:
        ValueError: if there is no such layer, or one that cannot be replaced. The model is then unchanged.
    """
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model is a {type(model).__name__} but must be a paddle.nn.Layer")
    stored = None
    if experts is not None:
        # Imported here because they need optional packages.
        from paddle_moe_ops.checkpoint.reader import Checkpoint
        from paddle_moe_ops.integrations.stored_experts import StoredExperts

        stored = StoredExperts(Checkpoint(experts, revision=revision), k_order)
    elif revision is not None or k_order is not None:
        raise ValueError("revision and k_order describe the checkpoint `experts`, which is None")
    steps = plan(model, stored)
    require_loaded(model, stored)
    return carry_out(model, steps)


def plan(model: paddle.nn.Layer, stored: "StoredExperts | None") -> dict[str, Step]:
    """By the name of each layer to replace. It checks everything, and changes nothing."""
    steps: dict[str, Step] = {}
    layers = dict(model.named_sublayers(include_self=True))
    for name, layer in layers.items():
        parent_name, _, attribute = name.rpartition(".")
        parent, classes, forward = layers[parent_name], paddleformers_classes(layer), None
        block = next((_BLOCKS[cls] for cls in classes if cls in _BLOCKS), None)
        try:
            if block and not isinstance(layer.experts, StackedExperts):
                owner, check, forward = block
                require(forward_owner(layer) == owner, OWN_FORWARD)
                check(layer)
                parent, attribute = layer, "experts"
            elif not (name and classes.keys() & _STACKED) or parent_name in steps or isinstance(parent, StackedExperts):
                continue
            form = _checked_form(parent, attribute, f"{name}.experts" if forward else name, model)
            read = stored.reader(name, form) if stored else None
            steps[name] = Step(type(layer).__name__, parent, attribute, form, forward, read)
        except UnsupportedError as error:
            raise ValueError(f"cannot patch {name or 'this layer'} ({type(layer).__name__}): {error}") from None
    if not steps:
        if any(isinstance(layer, StackedExperts) for layer in layers.values()):
            raise ValueError(f"this {type(model).__name__} is already patched")
        raise ValueError(
            f"this {type(model).__name__} has nothing to patch: it holds none of PaddleFormers' "
            f"{', '.join(_BLOCKS)} or MoeExperts"
        )
    return steps


def _checked_form(parent: paddle.nn.Layer, attribute: str, name: str, model: paddle.nn.Layer) -> Form:
    form, lora_config = read_experts(getattr(parent, attribute)), getattr(model, "lora_config", None)
    if form.base and not form.adapters:
        warn_of_missed_experts(name.removeprefix("model."), lora_config)  # as LoRAModel named them
    damaged = form.adapters and "GptOssMLP" in paddleformers_classes(parent)
    require(not damaged, "LoRAModel has dropped its biases and activation; load the model again, and patch it first")
    check_adapters(form.adapters.values(), form.sources, lora_config)
    return form


def carry_out(model: paddle.nn.Layer, steps: dict[str, Step]) -> dict[str, str]:
    """It empties `steps`, which frees a block's old weights before the next is copied."""
    replaced = {name: step.kind for name, step in steps.items()}
    stored = {name: step.read() for name, step in steps.items() if step.read}  # all first, since a file may be bad
    stacks = [_replace(steps.pop(name), stored.get(name)) for name in reversed(replaced)]
    if any(experts.quantized for experts in stacks):
        save_experts_apart(model)
    logging.getLogger("paddle_moe_ops").info("patched %d layers: %s", len(replaced), ", ".join(replaced))
    return replaced


def _replace(step: Step, stored: Mapping[str, Weight] | None) -> StackedExperts:
    experts, parent = stacked_experts(step.form, stored), step.parent
    experts.training = parent.training
    parent.add_sublayer(step.attribute, experts)
    if experts.adapters.stacked:
        watch_replacements(parent, partial(experts.adapters.replace_experts, step.attribute))
    if step.forward:
        parent.forward = MethodType(step.forward, parent)
    return experts
