"""Convert a checkpoint's experts to low-bit formats."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_moe_ops.cli.device import add_device_argument, use_device
from paddle_moe_ops.cli.models import FOLDER_OR_NAME, add_revision_argument
from paddle_moe_ops.cli.tables import print_table, size
from paddle_moe_ops.formats import FORMATS, K_ORDERS
from paddle_moe_ops.ops.arguments import integer

if TYPE_CHECKING:
    from paddle_moe_ops.checkpoint.convert import Calibration, Outcome
    from paddle_moe_ops.checkpoint.plan import Plan
    from paddle_moe_ops.checkpoint.reader import Checkpoint

CALIBRATION_TOKENS = 2**16
NEED_CALIBRATING = ("wint2", "wint2.5", "wint2.75")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=FOLDER_OR_NAME)
    parser.add_argument("destination", metavar="DST", type=Path, help="a new folder, or that of an unfinished run")
    parser.add_argument("--format", required=True, choices=[*FORMATS, "keep"], help="for all that no rule covers")
    parser.add_argument(
        "--rule",
        action="append",
        default=[],
        metavar="WHERE=FORMAT",
        help="another format for some layers or one projection, such as 0-3=wint2.75, down=wint2.5 or 23:up=keep; "
        "may be repeated, and later rules win",
    )
    parser.add_argument("--calibrate", action="store_true", help="on a built-in text of prose, code and chat")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--text", metavar="FILE", type=Path, help="calibrate on this text instead")
    inputs.add_argument(
        "--calibration", metavar="FILE", type=Path, help="safetensors with each MoE block's inputs, named layers.N"
    )
    parser.add_argument(
        "--tokens", type=int, metavar="N", help=f"the most to take from the text (default: {CALIBRATION_TOKENS})"
    )
    parser.add_argument(
        "--group-size", type=int, choices=(64, 128), help="rows that share a scale in wint4 and wint8 (default: all)"
    )
    parser.add_argument("--k-order", choices=K_ORDERS, default="natural", help="wint2's row order (default: natural)")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace a checkpoint in DST once the new one is whole; files that no conversion wrote are set aside",
    )
    add_revision_argument(parser)
    add_device_argument(parser)


def run(options: argparse.Namespace) -> None:
    from paddle_moe_ops.checkpoint.convert import Conversion
    from paddle_moe_ops.checkpoint.plan import Plan, parse_rule, plan_formats
    from paddle_moe_ops.checkpoint.reader import Checkpoint

    use_device(options.device)
    if options.calibrate and options.calibration:
        raise ValueError("--calibrate runs the model on a text, and --calibration reads its states; pass one of them")
    if options.tokens is not None and not (options.calibrate or options.text):
        raise ValueError("--tokens is for --calibrate or --text")
    rules = [parse_rule(text) for text in options.rule]
    source, folder = Checkpoint(options.source, revision=options.revision), options.destination.expanduser()
    plan = Plan(plan_formats(source.moe_layers, options.format, rules), options.k_order, options.group_size)
    conversion = Conversion(source, folder, plan, lambda: _calibration(options, source, plan), options.overwrite)
    outcome = conversion.run(lambda: _announce(plan, conversion.calibration))
    _report(source, folder, outcome, conversion.calibration is not None)


def _announce(plan: "Plan", calibration: "Calibration | None") -> None:
    if calibration:
        print(f"Calibrating on {calibration.tokens} tokens.", file=sys.stderr)
    elif lossy := next((format for format in plan.formats.values() if format in NEED_CALIBRATING), None):
        warning = f"{lossy} needs calibrating, or it can ruin a model; add --calibrate or --text FILE"
        print(f"Warning: {warning}.", file=sys.stderr)


def _calibration(options: argparse.Namespace, source: "Checkpoint", plan: "Plan") -> "Calibration | None":
    from paddle_moe_ops.checkpoint.calibration_file import CalibrationFile

    if options.calibration:
        hidden_size = source.settings["hidden_size"]
        return CalibrationFile(options.calibration.expanduser(), plan.layers, source.num_layers, hidden_size)
    if options.calibrate or options.text:
        from paddle_moe_ops.model.text_calibration import TextCalibration

        tokens = CALIBRATION_TOKENS if options.tokens is None else integer("--tokens", options.tokens)
        return TextCalibration.read(source, options.text, tokens)
    return None


def _report(source: "Checkpoint", folder: Path, outcome: "Outcome", calibrated: bool) -> None:
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.checkpoint.stored_layer import StoredLayer

    result = Checkpoint(folder)
    pairs = [(StoredLayer(source, number), StoredLayer(result, number)) for number in source.moe_layers]
    rows = [
        [
            new.number,
            *new.encodings,
            size(old.expert_bytes),
            size(new.expert_bytes),
            f"{8 * new.expert_bytes / result.weights_per_layer:.2f}",
            f"{outcome.errors.get(new.number, 0):.3f}",
        ]
        for old, new in pairs
    ]
    before, after = (sum(layer.expert_bytes for layer in side) for side in zip(*pairs, strict=True))
    bits, mean = 8 * after / result.weights_per_layer / len(pairs), sum(outcome.errors.values()) / len(pairs)
    rows.append(["all", "", "", size(before), size(after), f"{bits:.2f}", f"{mean:.3f}"])
    print_table(["layer", "up", "down", "before", "after", "bits", "error"], rows, text_columns=3)
    tokens = "calibration states" if calibrated else "random tokens"
    print(f"\nSizes are those of the routed experts. The error is that of their output, relative, on {tokens}.")
    if outcome.resumed:
        print(f"Resumed: {outcome.resumed} of {len(outcome.errors)} layers came from an earlier run.")
    if outcome.set_aside:
        print(f"Moved the files that were in the way to {outcome.set_aside}.")
    print(f"Wrote {folder}: {size(result.shards.nbytes)}, from {size(source.shards.nbytes)}.")
