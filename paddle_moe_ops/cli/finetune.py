"""Train a LoRA adapter over a model's frozen experts. After an interruption, the same command resumes."""

import argparse
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from paddle_moe_ops.cli.device import use_device
from paddle_moe_ops.cli.models import add_model_arguments, open_model
from paddle_moe_ops.model.decoder import Decoder
from paddle_moe_ops.ops.arguments import finite, integer
from paddle_moe_ops.ops.fused_moe import MAX_RANK

if TYPE_CHECKING:
    from paddle_moe_ops.model.tuning.examples import Example
    from paddle_moe_ops.model.tuning.run_folder import RunFolder
    from paddle_moe_ops.model.tuning.trainer import Trainer

MAX_LENGTH = 1024
_COUNTS = {"epochs": 1, "batch_size": 1, "accumulate": 1, "max_length": 2, "eval_every": 1}  # with their least values
_COUNTS |= {"seed": 0, "held_out": 0, "save_every": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def count(name: str, default: int | None, meaning: str, metavar: str = "N") -> None:
        shown = "" if default is None else f" (default: {default})"
        add(name, type=int, default=default, metavar=metavar, help=meaning + shown)

    add = parser.add_argument
    add_model_arguments(parser)
    add("out", metavar="OUT", type=Path, help="the folder for the adapter")
    add("--data", required=True, metavar="FILE", type=Path, help='plain text, or JSON lines of "text" or "messages"')
    count("--rank", 8, "of each adapter")
    add("--alpha", type=float, metavar="A", help="the update is scaled by alpha / rank (default: the rank)")
    add("--attention", action="store_true", help="adapt attention's projections as well as the routed experts")
    count("--epochs", 3, "passes over the data")
    add("--learning-rate", type=float, default=1e-3, metavar="R", help="Adam's highest (default: %(default)s)")
    count("--batch-size", 4, "examples that run together")
    count("--accumulate", 2, "batches whose gradients make one step")
    count("--max-length", None, f"the most tokens in an example (default: {MAX_LENGTH}, or the model's context)")
    add("--no-recompute", action="store_true", help="keep each layer's activations: faster, but takes more memory")
    count("--held-out", None, "examples that only measure the loss (default: a tenth, up to 100)")
    count("--eval-every", None, "steps between held-out losses (default: an epoch)")
    count("--save-every", 120, "the time between saves of the state that a run resumes from", "SECONDS")
    count("--seed", 0, "of the adapters' first values and the order of the examples")


def run(options: argparse.Namespace) -> None:
    from paddle_moe_ops.model.tuning.examples import Encoder, hold_out
    from paddle_moe_ops.model.tuning.loss import learnt_tokens
    from paddle_moe_ops.model.tuning.records import read_records
    from paddle_moe_ops.model.tuning.run_folder import RunFolder, data_digest, model_digest
    from paddle_moe_ops.model.tuning.trainer import Recipe, Trainer

    use_device(options.device)
    _check_numbers(options)
    recipe = Recipe(*(getattr(options, name) for name in Recipe._fields))
    records, folder = read_records(options.data), RunFolder(options.out.expanduser())
    stored, tokenizer = open_model(options.model, options.revision, options.dtype, options.k_order)
    length = options.max_length or min(MAX_LENGTH, stored.context_length)
    if length > stored.context_length:
        raise ValueError(f"--max-length is {length} but the model's context holds {stored.context_length} tokens")
    encoder = Encoder(stored, tokenizer, length, datetime.fromisoformat(folder.log["begun"]))
    examples, held_out = hold_out(encoder.groups(options.data, records), options.held_out)
    settings = {name: getattr(options, name) for name in (*Recipe._fields, "dtype", "k_order", "held_out")}
    digests = {"model": model_digest(stored.checkpoint), "data": data_digest([*examples, *held_out])}
    folder.require_same(settings | {"max_length": length} | digests)

    with folder.claimed():
        if cut := encoder.cut:
            _note(f"chats that are cut at --max-length {length}: {len(cut)}, the first on line {cut[0]}")
        kind = "examples" if records[0].line else "windows of plain text"
        _note(f"{len(examples)} {kind}, with {learnt_tokens(examples)} tokens to learn; {len(held_out)} held out")
        model = stored.load()
        trainer = Trainer(model, examples, recipe, not options.no_recompute)
        if state := folder.saved_state():
            trainer.restore(state)
            _note(f"resuming after step {len(folder.log['loss'])}")
        del state
        _train(model, trainer, held_out, folder, options)
        folder.finish(model)
    print(f"wrote {options.out}: {sum(int(factor.size) for factor in trainer.factors.values()):,} parameters")


def _train(
    model: Decoder, trainer: "Trainer", held_out: list["Example"], folder: "RunFolder", options: argparse.Namespace
) -> None:
    from paddle_moe_ops.model.tuning.loss import mean_loss

    def measure() -> None:
        if held_out:
            loss = folder.log["held_out_loss"][str(len(losses))] = mean_loss(model, held_out, options.batch_size)
            with tqdm.external_write_mode():
                print(f"step {len(losses)} of {trainer.steps}: held-out loss {loss:.4f}", flush=True)

    losses, saved = folder.log["loss"], time.monotonic()
    if not losses:
        measure()
    with tqdm(desc="training", total=trainer.steps, initial=len(losses), unit="step", leave=False) as bar:
        while len(losses) < trainer.steps:
            losses.append(trainer.step(len(losses)))
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            bar.update()
            if len(losses) == trainer.steps or not len(losses) % (options.eval_every or trainer.steps_an_epoch):
                measure()
            if time.monotonic() - saved >= options.save_every:
                folder.save(trainer.state())
                saved = time.monotonic()


def _check_numbers(options: argparse.Namespace) -> None:
    integer("--rank", options.rank, 1, MAX_RANK)
    options.alpha = float(options.rank) if options.alpha is None else options.alpha
    for name, value in (("--alpha", options.alpha), ("--learning-rate", options.learning_rate)):
        if finite(name, value) <= 0:
            raise ValueError(f"{name} is {value} but must be more than 0")
    for name, lowest in _COUNTS.items():
        if (value := getattr(options, name)) is not None:
            integer(f"--{name.replace('_', '-')}", value, lowest)


def _note(message: str) -> None:
    print(f"[{message}]", file=sys.stderr)
