"""Whole language models: one small decoder around `nn.MoE`. Reading one from files needs the `models` extra."""

import os
from typing import Any

from paddle_moe_ops.model.decoder import Decoder


def load(
    checkpoint: str | os.PathLike[str],
    *,
    dtype: Any = None,
    revision: str | None = None,
    k_order: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Decoder:
    """Load a whole model onto the current device, as a `Decoder` in evaluation mode. Needs the `models` extra.

    Args:
        checkpoint: a folder, or a name on the Hugging Face hub: an original, converted or published quantised model.
        dtype: float32, float16 or bfloat16, for the float matrices. The checkpoint's own by default.
        revision: a commit, branch or tag on the hub.
        k_order: "natural" or "permuted", for wint2 weights whose checkpoint does not state their row order.
        adapter: a folder with a LoRA adapter of PEFT or PaddleFormers. All other parameters are then frozen.
    """
    # Imported here because they need optional packages.
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.model.stored_model import StoredModel

    return StoredModel(Checkpoint(checkpoint, revision=revision), dtype, k_order, adapter).load()
