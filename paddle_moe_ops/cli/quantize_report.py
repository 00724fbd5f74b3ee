"""What `quantize` prints of its choices and its result."""

import math
from pathlib import Path

from paddle_moe_ops.checkpoint.convert import Outcome
from paddle_moe_ops.checkpoint.quantization import PROJECTIONS, SHARED_PROJECTIONS, Formats, has_shared
from paddle_moe_ops.checkpoint.reader import Checkpoint, runs
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.cli.tables import print_table, size
from paddle_moe_ops.model.layerwise import Windows
from paddle_moe_ops.model.perplexity import score
from paddle_moe_ops.model.stored_model import StoredModel


def print_choice(formats: Formats) -> None:
    print("Chosen formats, by layer:")
    for weight, word in {"w1": "up", "w2": "down", "shared.w1": "shared up", "shared.w2": "shared down"}.items():
        for format in sorted({format for key, format in formats.items() if key[1] == weight}):
            layers = sorted(layer for layer, name in formats if name == weight and formats[layer, name] == format)
            print(f"  {word} in {format}: {runs(layers)}")
    print(flush=True)


def print_quality(original: StoredModel, folder: Path, held_out: Windows) -> None:
    if not held_out:
        print("The text was too short to hold any of it out, so the quality has not been measured.")
        return
    scores = score(StoredModel(Checkpoint(folder)), held_out, original)
    print(
        f"On {scores.tokens} tokens held out from calibration: perplexity {scores.perplexity:.2f}, from "
        f"{scores.reference_perplexity:.2f}; KL divergence {scores.kl_divergence:.4f}."
    )


def print_sizes(source: Checkpoint, folder: Path, outcome: Outcome, calibrated: bool) -> None:
    result = Checkpoint(folder)
    shared = has_shared(result.quantization.formats)
    parts = {"": PROJECTIONS} | ({" shared": SHARED_PROJECTIONS} if shared else {})
    rows, totals = [], []
    for number in source.moe_layers:
        layers = StoredLayer(source, number), StoredLayer(result, number)
        for label, weights in parts.items():
            old, new = ([layer.projection(weight) for weight in weights] for layer in layers)
            before, after = (sum(entry.nbytes for each in side for entry in each.entries) for side in (old, new))
            totals.append((before, after, sum(math.prod(each.shape) for each in new)))
            error = "" if label else f"{outcome.errors.get(number, 0):.3f}"
            rows.append([f"{number}{label}", *(each.encoding for each in new), *_sizes(*totals[-1]), error])
    mean = sum(outcome.errors.values()) / len(source.moe_layers)
    rows.append(["all", "", "", *_sizes(*map(sum, zip(*totals, strict=True))), f"{mean:.3f}"])
    print_table(["layer", "up", "down", "before", "after", "bits", "error"], rows, text_columns=3)
    experts, tokens = (
        "routed and shared" if shared else "routed",
        "calibration states" if calibrated else "random tokens",
    )
    print(f"\nSizes are those of the {experts} experts. The error is that of their output, relative, on {tokens}.")
    if outcome.resumed:
        print(f"Resumed: {outcome.resumed} of {len(outcome.errors)} layers came from an earlier run.")
    if outcome.set_aside:
        print(f"Moved the files that were in the way to {outcome.set_aside}.")
    print(f"Wrote {folder}: {size(result.shards.nbytes)}, from {size(source.shards.nbytes)}.", flush=True)


def _sizes(before: int, after: int, weights: int) -> list[str]:
    return [size(before), size(after), f"{8 * after / weights:.2f}"]
