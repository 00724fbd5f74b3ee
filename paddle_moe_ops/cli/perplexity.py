"""Measure how well a model predicts a text, and how far it is from another model."""

import argparse
import json
from pathlib import Path

from paddle_moe_ops.cli.device import use_device
from paddle_moe_ops.cli.models import add_adapter_argument, add_model_arguments, open_model, revision
from paddle_moe_ops.ops.arguments import integer

WINDOW = 512
_LINES = {
    "tokens": "tokens                {}",
    "perplexity": "perplexity            {:.3f}",
    "reference_perplexity": "reference perplexity  {:.3f}",
    "kl_divergence": "KL divergence         {:.4f}",
    "top1_agreement": "top-1 agreement       {:.1%}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_adapter_argument(parser)
    parser.add_argument("--text", required=True, metavar="FILE", type=Path, help="UTF-8 text")
    parser.add_argument("--window", type=int, metavar="N", help=f"tokens that are read together (default: {WINDOW})")
    parser.add_argument("--reference", metavar="MODEL", help="also give KL divergence and top-1 agreement with this")
    parser.add_argument("--reference-revision", type=revision, metavar="REVISION", help="--revision, for the reference")
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")


def run(options: argparse.Namespace) -> None:
    from paddle_moe_ops.model.perplexity import score
    from paddle_moe_ops.model.text_file import read_text

    use_device(options.device)
    if options.reference_revision and not options.reference:
        raise ValueError("--reference-revision is for --reference")
    text = read_text(options.text)
    model, tokenizer = open_model(options.model, options.revision, options.dtype, options.k_order, options.adapter)
    ids, context, reference = tokenizer.encode(text), model.context_length, None
    if options.reference:
        reference, theirs = open_model(options.reference, options.reference_revision, options.dtype)
        if reference.vocab_size != model.vocab_size or theirs.encode(text) != ids:
            raise ValueError(f"{options.reference}: has another vocabulary, so its predictions cannot be compared")
        context = min(context, reference.context_length)
    window = min(WINDOW, context) if options.window is None else integer("--window", options.window, 2)
    if window > context:
        raise ValueError(f"--window is {window} but the model's context holds {context} tokens")
    if not (windows := [run for run in tokenizer.windows(ids, window) if len(run) > 1]):
        raise ValueError(f"{options.text}: has fewer than two tokens, so there is none to predict")
    results = {name: value for name, value in score(model, windows, reference)._asdict().items() if value is not None}
    if options.json:
        print(json.dumps(results | {"window": window}))
    else:
        print("\n".join(_LINES[name].format(value) for name, value in results.items()))
