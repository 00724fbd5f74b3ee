"""What stacked experts must know of the PaddleFormers Trainer that is calling them. It has no hook for a layer."""

from typing import Any

from paddle_moe_ops._paddle.stack import training_arguments

_PLAIN_FORMAT = "pass save_checkpoint_format=None and load_checkpoint_format=None to TrainingArguments"


def check_running_trainer() -> None:
    """Refuse the checkpoints that would lose trained experts: those that take each tensor for one whole parameter."""
    arguments = training_arguments()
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
