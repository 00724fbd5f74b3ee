"""What `generate` and `chat` share: the options for sampling, and printing tokens as they come."""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from paddle_moe_ops.model.decoder import Decoder
from paddle_moe_ops.model.sampling import Sampler
from paddle_moe_ops.ops.arguments import integer

if TYPE_CHECKING:
    from paddle_moe_ops.model.tokenizer import Tokenizer


def add_sampling_arguments(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    add = parser.add_argument
    add("--max-tokens", type=int, default=max_tokens, metavar="N", help="the most to write (default: %(default)s)")
    add("--temperature", type=float, default=0, metavar="T", help="0, the default, takes the likeliest token")
    add("--top-p", type=float, default=1, metavar="P", help="draw from the likeliest tokens that make up this share")
    add("--seed", type=int, help="makes the draws repeatable")


def check_sampling(options: argparse.Namespace) -> None:
    integer("--max-tokens", options.max_tokens)
    Sampler(options.temperature, options.top_p, options.seed)


def require_room(name: str, prompt: list[int], context_length: int) -> None:
    if len(prompt) >= context_length:
        raise ValueError(f"{name} has {len(prompt)} tokens, which leaves no room in a context of {context_length}")


def write(model: Decoder, tokenizer: "Tokenizer", prompt: list[int], options: argparse.Namespace) -> list[int]:
    """Prints what follows the prompt, and the speed on stderr. Returns the new ids, without the end token."""
    limit = min(options.max_tokens, model.context_length - len(prompt))
    stream = model.stream(prompt, limit, temperature=options.temperature, top_p=options.top_p, seed=options.seed)
    ids: list[int] = []
    times = [time.perf_counter()]

    def until_the_end() -> Iterator[int]:
        for token in stream:
            times.append(time.perf_counter())
            if token in model.end_tokens or token == tokenizer.end:
                return
            ids.append(token)
            yield token

    for piece in tokenizer.stream(until_the_end()):
        print(piece, end="", flush=True)
    print(flush=True)
    # The first token comes from reading the prompt, so it counts in the rate only if it is the only one.
    steps = times[1:] if len(times) > 2 else times
    report = f"{len(ids)} tokens, {(len(steps) - 1) / (steps[-1] - steps[0]):.1f} tokens/s"
    report += f"; the prompt's {len(prompt)} took {times[1] - times[0]:.2f} s"
    if len(ids) == limit:
        report += "; stopped at --max-tokens" if limit == options.max_tokens else "; the context is full"
    print(f"[{report}]", file=sys.stderr)
    return ids
