"""Asks the stack what Paddle or PaddleFormers is doing, where they set no flag and pass no argument."""

import traceback
from typing import Any


def _locals_of(module: str, *functions: str) -> dict[str, Any]:
    """Those of the innermost of these functions that is running. Empty if none is."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module:
            return frame.f_locals
    return {}


def exporting() -> bool:
    """jit.save traces exactly as training does."""
    return bool(_locals_of("paddle.jit.api", "save"))


def _trainer_arguments(*methods: str) -> Any:
    trainer = _locals_of("paddleformers.trainer.trainer", *methods).get("self")
    return None if trainer is None else trainer.args


def training_arguments() -> Any:
    """Those of the PaddleFormers Trainer that is training, or None."""
    return _trainer_arguments("train")


def running_lora_config(method: str) -> Any:
    """That of the PaddleFormers LoRAModel that is running this method, or None."""
    model = _locals_of("paddleformers.peft.lora.lora_model", method).get("self")
    return None if model is None else model.lora_config


def in_trainers_flex_checkpoint() -> bool:
    """Whether that Trainer is saving or resuming its own state, as opposed to weights alone."""
    if arguments := _trainer_arguments("_load_flex_checkpoint"):
        return not getattr(arguments, "load_from_hf", False)
    return _trainer_arguments("_save_flex_model_state", "_save_flex_optimizer_state") is not None
