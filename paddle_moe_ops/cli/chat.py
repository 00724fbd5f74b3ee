"""Talk to a model, in the form that its chat template gives. Each line of the standard input is a message."""

import argparse
import functools
import sys
from collections.abc import Iterator

from paddle_moe_ops.cli.device import use_device
from paddle_moe_ops.cli.models import add_adapter_argument, add_model_arguments, open_model
from paddle_moe_ops.cli.writing import add_sampling_arguments, check_sampling, require_room, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_adapter_argument(parser)
    parser.add_argument("--system", metavar="TEXT", help="instructions that come before the conversation")
    add_sampling_arguments(parser, max_tokens=1024)


def run(options: argparse.Namespace) -> None:
    from paddle_moe_ops.model.chat_template import Conversation, find_chat_template

    use_device(options.device)
    check_sampling(options)
    stored, tokenizer = open_model(options.model, options.revision, options.dtype, options.k_order, options.adapter)
    if (template := find_chat_template(stored.checkpoint.source, tokenizer)) is None:
        raise ValueError(f"{options.model}: has no chat template; `paddle-moe-ops generate` needs none")
    conversation, context = Conversation(template, options.system), stored.context_length
    require_room("the chat template's opening", conversation.prompt("Hi"), context)
    model, typed = functools.cache(stored.load), sys.stdin.isatty()
    if typed:  # otherwise the first message is there to be checked, before the wait
        model()
    for message in filter(str.strip, _typed_lines() if typed else (line.rstrip("\r\n") for line in sys.stdin)):
        try:
            require_room("the message", conversation.prompt(message, remembering=False), context)
        except ValueError as error:
            if not typed:
                raise
            print(f"[{error}]", file=sys.stderr)
            continue
        if conversation.forget_to_fit(message, context - min(options.max_tokens, context // 4)):
            print("[the context is full, so the oldest turns are forgotten]", file=sys.stderr)
        conversation.add(message, tokenizer.answer(write(model(), tokenizer, conversation.prompt(message), options)))


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401 (importing it gives input() editing and history)

    print("[Ctrl-D ends the chat]", file=sys.stderr)
    try:
        while True:
            yield input("> ")
    except EOFError:
        print()
