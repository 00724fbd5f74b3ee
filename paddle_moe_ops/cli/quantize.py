"""Convert a checkpoint's experts to low-bit formats."""

import argparse
from pathlib import Path

from paddle_moe_ops.cli.device import add_device_argument, use_device
from paddle_moe_ops.cli.tables import print_table, size
from paddle_moe_ops.formats import FORMATS, K_ORDERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a folder, or a name on the Hugging Face hub")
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
    parser.add_argument(
        "--calibration", metavar="FILE", type=Path, help="safetensors with each MoE block's inputs, named layers.N"
    )
    parser.add_argument("--k-order", choices=K_ORDERS, default="natural", help="wint2's row order (default: natural)")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace a checkpoint in DST once the new one is whole; files that no conversion wrote are set aside",
    )
    add_device_argument(parser)


def run(options: argparse.Namespace) -> None:
    from paddle_moe_ops.checkpoint.convert import Conversion
    from paddle_moe_ops.checkpoint.plan import parse_rule, plan_formats
    from paddle_moe_ops.checkpoint.reader import Checkpoint
    from paddle_moe_ops.checkpoint.stored_layer import StoredLayer

    use_device(options.device)
    rules = [parse_rule(text) for text in options.rule]
    source, folder = Checkpoint(options.source), options.destination.expanduser()
    formats = plan_formats(source.moe_layers, options.format, rules)
    calibration = options.calibration and options.calibration.expanduser()
    outcome = Conversion(
        source, folder, formats, k_order=options.k_order, calibration=calibration, overwrite=options.overwrite
    ).run()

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
    tokens = "calibration states" if options.calibration else "random tokens"
    print(f"\nSizes are those of the routed experts. The error is that of their output, relative, on {tokens}.")
    if outcome.resumed:
        print(f"Resumed: {outcome.resumed} of {len(outcome.errors)} layers came from an earlier run.")
    if outcome.set_aside:
        print(f"Moved the files that were in the way to {outcome.set_aside}.")
    print(f"Wrote {folder}: {size(result.shards.nbytes)}, from {size(source.shards.nbytes)}.")
