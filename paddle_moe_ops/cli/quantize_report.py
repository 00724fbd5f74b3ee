"""What `quantize` prints of its choices and its result."""

from pathlib import Path

from paddle_moe_ops.checkpoint.convert import Outcome
from paddle_moe_ops.checkpoint.quantization import Formats
from paddle_moe_ops.checkpoint.reader import Checkpoint, runs
from paddle_moe_ops.checkpoint.stored_layer import StoredLayer
from paddle_moe_ops.cli.tables import print_table, size
from paddle_moe_ops.model.layerwise import Windows
from paddle_moe_ops.model.perplexity import score
from paddle_moe_ops.model.stored_model import StoredModel


def print_choice(formats: Formats) -> None:
    print("Chosen formats, by layer:")
    for weight, word in (("w1", "up"), ("w2", "down")):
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
    print(f"Wrote {folder}: {size(result.shards.nbytes)}, from {size(source.shards.nbytes)}.", flush=True)
