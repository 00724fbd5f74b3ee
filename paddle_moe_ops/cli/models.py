"""The options that name a checkpoint, and say how to load it."""

import argparse
from typing import TYPE_CHECKING

from paddle_moe_ops._paddle.dtypes import FLOATS
from paddle_moe_ops.cli.device import add_device_argument
from paddle_moe_ops.formats import K_ORDERS

if TYPE_CHECKING:
    from paddle_moe_ops.model.stored_model import StoredModel
    from paddle_moe_ops.model.tokenizer import Tokenizer

FOLDER_OR_NAME = "a folder, or a name on the Hugging Face hub"


def revision(name: str) -> str:
    if not name:
        raise ValueError  # argparse words the message
    return name


def add_revision_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", type=revision, help="a commit, branch or tag on the hub")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=FOLDER_OR_NAME)
    add_revision_argument(parser)
    parser.add_argument("--dtype", choices=FLOATS, help="of the float matrices (default: as stored)")
    parser.add_argument("--k-order", choices=K_ORDERS, help="for a wint2 checkpoint that does not state its row order")
    add_device_argument(parser)


def add_adapter_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", metavar="FOLDER", help="a LoRA adapter, from finetune, PEFT or PaddleFormers")


def open_model(
    name: str, revision: str | None, dtype: str | None = None, k_order: str | None = None, adapter: str | None = None
) -> tuple["StoredModel", "Tokenizer"]:
    """No weight is read yet, so that a fault in the other inputs is found first."""
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.model.stored_model import StoredModel
    from paddle_moe_ops.model.tokenizer import load_tokenizer

    stored = StoredModel(Checkpoint(name, revision=revision), dtype, k_order, adapter)
    return stored, load_tokenizer(stored.checkpoint.source, stored.vocab_size)
