"""Continue a text."""

import argparse

from paddle_moe_ops.cli.device import use_device
from paddle_moe_ops.cli.models import add_adapter_argument, add_model_arguments, open_model
from paddle_moe_ops.cli.writing import add_sampling_arguments, check_sampling, require_room, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_adapter_argument(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the start of the text")
    add_sampling_arguments(parser, max_tokens=128)


def run(options: argparse.Namespace) -> None:
    use_device(options.device)
    check_sampling(options)
    stored, tokenizer = open_model(options.model, options.revision, options.dtype, options.k_order, options.adapter)
    if not (ids := tokenizer.encode(options.prompt)):
        raise ValueError("the prompt is empty")
    prompt = tokenizer.start + ids
    require_room("the prompt", prompt, stored.context_length)
    model = stored.load()
    print(options.prompt, end="", flush=True)
    write(model, tokenizer, prompt, options)
