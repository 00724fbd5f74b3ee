"""Convert a checkpoint's experts to low-bit formats."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_moe_ops.cli.device import add_device_argument, use_device
from paddle_moe_ops.cli.models import FOLDER_OR_NAME, add_revision_argument
from paddle_moe_ops.formats import FORMATS, K_ORDERS
from paddle_moe_ops.nn.encoding import EncodingOptions
from paddle_moe_ops.ops.arguments import integer

if TYPE_CHECKING:
    from paddle_moe_ops.checkpoint.convert import Calibration
    from paddle_moe_ops.checkpoint.plan import Plan
    from paddle_moe_ops.checkpoint.quantization import Formats
    from paddle_moe_ops.checkpoint.reader import Checkpoint

FEWEST_BITS, MOST_BITS = 2, 4.5
CALIBRATION_TOKENS, TRAINING_TOKENS = 2**16, 2**15
NEED_CALIBRATING = ("wint2", "wint2.5", "wint2.75", "trellis2", "trellis2.5")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=FOLDER_OR_NAME)
    parser.add_argument("destination", metavar="DST", type=Path, help="a new folder, or that of an unfinished run")
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument(
        "--bits",
        type=float,
        metavar="B",
        help=f"from {FEWEST_BITS} to {MOST_BITS} a weight of the experts, spent where they help most; it calibrates",
    )
    size.add_argument("--format", choices=[*FORMATS, "keep"], help="one format for all that no rule covers")
    parser.add_argument(
        "--rule",
        action="append",
        default=[],
        metavar="WHERE=FORMAT",
        help="another format for some layers or one projection, such as 0-3=wint2.75, down=wint2.5 or 23:up=keep; "
        "may be repeated, and later rules win",
    )
    parser.add_argument(
        "--shared",
        nargs="?",
        const=True,
        default=False,
        choices=list(FORMATS),
        metavar="FORMAT",
        help="quantise the shared experts too: in this format, or else as the routed ones; --bits then counts them",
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
        "--training-tokens",
        type=int,
        metavar="N",
        help=f"to train the scales on; fewer are quicker, and 0 leaves that out (default: {TRAINING_TOKENS})",
    )
    parser.add_argument(
        "--group-size",
        type=int,
        choices=(32, 64, 128),
        help="rows that share a scale in wint4 and wint8 (default: all)",
    )
    parser.add_argument("--zero-point", action="store_true", help="give each scale of wint4 and wint8 a zero point")
    parser.add_argument("--k-order", choices=K_ORDERS, default="natural", help="wint2's row order (default: natural)")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace a checkpoint in DST once the new one is whole; files that no conversion wrote are set aside",
    )
    add_revision_argument(parser)
    add_device_argument(parser)


def run(options: argparse.Namespace) -> None:
    from paddle_moe_ops.checkpoint.budget import SMALLEST, Budget, expert_bytes
    from paddle_moe_ops.checkpoint.convert import Conversion
    from paddle_moe_ops.checkpoint.plan import Plan, parse_rule, plan_formats
    from paddle_moe_ops.checkpoint.quantization import has_shared
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.cli.quantize_report import print_choice, print_quality, print_sizes
    from paddle_moe_ops.model.calibrating.scale_training import require_training_memory
    from paddle_moe_ops.model.calibrating.text_calibration import TextCalibration

    use_device(options.device)
    _check_options(options)
    rules = [parse_rule(text) for text in options.rule]
    source, folder = Checkpoint(options.source, revision=options.revision), options.destination.expanduser()
    formats = plan_formats(source.moe_layers, options.format or SMALLEST, rules, options.shared)
    plan = Plan(formats, EncodingOptions(options.k_order, options.group_size, options.zero_point))
    conversion = Conversion(source, folder, plan, lambda: _calibration(options, source, plan), options.overwrite)
    budget = None if options.bits is None else Budget(options.bits, source, plan, rules, options.shared)
    text = conversion.calibration if isinstance(conversion.calibration, TextCalibration) else None
    if text and conversion.trains_scales:
        require_training_memory(text.model, budget.bytes if budget else expert_bytes(source, plan), has_shared(formats))

    def start() -> "Formats":
        _announce(plan, conversion.calibration)
        if not (budget and text):
            return formats
        print_choice(chosen := budget.spend(text.sensitivities(options.shared is True)))
        return chosen

    print_sizes(source, folder, conversion.run(start), conversion.calibration is not None)
    if text:
        print_quality(text.model, folder, text.held_out)


def _check_options(options: argparse.Namespace) -> None:
    if options.bits is not None and not FEWEST_BITS <= options.bits <= MOST_BITS:
        raise ValueError(f"--bits is {options.bits:g} but must be from {FEWEST_BITS} to {MOST_BITS}")
    flags = {"--calibrate": options.calibrate, "--text": options.text, "--bits": options.bits}
    on_text = next((flag for flag, value in flags.items() if value), None)
    if on_text and options.calibration:
        raise ValueError(f"{on_text} runs the model on a text, and --calibration reads its states; pass one of them")
    for flag, count, least in (("--tokens", options.tokens, 1), ("--training-tokens", options.training_tokens, 0)):
        if count is not None:
            if not on_text:
                raise ValueError(f"{flag} is for --calibrate or --text, or for --bits")
            integer(flag, count, least)


def _announce(plan: "Plan", calibration: "Calibration | None") -> None:
    if calibration:
        print(f"Calibrating on {calibration.tokens} tokens.", file=sys.stderr)
    elif lossy := next((format for format in plan.formats.values() if format in NEED_CALIBRATING), None):
        warning = f"{lossy} needs calibrating, or it can ruin a model; add --calibrate or --text FILE"
        print(f"Warning: {warning}.", file=sys.stderr)


def _calibration(options: argparse.Namespace, source: "Checkpoint", plan: "Plan") -> "Calibration | None":
    from paddle_moe_ops.checkpoint.calibration_file import CalibrationFile
    from paddle_moe_ops.model.calibrating.text_calibration import TextCalibration

    if options.calibration:
        hidden_size = source.settings["hidden_size"]
        return CalibrationFile(options.calibration.expanduser(), plan.layers, source.num_layers, hidden_size)
    if options.calibrate or options.text or options.bits:
        training = TRAINING_TOKENS if options.training_tokens is None else options.training_tokens
        return TextCalibration.read(source, options.text, options.tokens or CALIBRATION_TOKENS, training)
    return None
