"""What stacked experts must know of the PaddleFormers Trainer that is calling them. It has no hook for a layer."""

import traceback
from typing import Any

_PLAIN_FORMAT = "pass save_checkpoint_format=None and load_checkpoint_format=None to TrainingArguments"


def _arguments_in(*methods: str) -> Any:
    """The TrainingArguments of the Trainer that is running one of these methods, or None."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in methods and frame.f_globals.get("__name__") == "paddleformers.trainer.trainer":
            return frame.f_locals["self"].args
    return None


def in_trainers_flex_checkpoint() -> bool:
    """Whether Trainer is saving or resuming its own state, as opposed to weights alone."""
    if arguments := _arguments_in("_load_flex_checkpoint"):
        return not getattr(arguments, "load_from_hf", False)
    return _arguments_in("_save_flex_model_state", "_save_flex_optimizer_state") is not None


def check_running_trainer() -> None:
    """Refuse the checkpoints that would lose trained experts: those that take each tensor for one whole parameter."""
    arguments = _arguments_in("train")
    if arguments and (setting := _unsafe_setting(arguments)):
        raise ValueError(
            f"Trainer could not save and resume experts that pmo.patch has stacked, because of {setting}; "
            f"{_PLAIN_FORMAT}, or freeze the experts"
        )


def _unsafe_setting(arguments: Any) -> str | None:
    format = arguments.save_checkpoint_format
    if not format or arguments.save_strategy == "no":
        return None
    if arguments.sharding:
        return f"sharding with the format {format}"
    if format == "unified_checkpoint" and "skip_save_model_weight" in arguments.unified_checkpoint_config:
        return "skip_save_model_weight"
    return None
