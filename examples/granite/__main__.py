"""Run Granite 3.1 1B-A400M, original or converted: python -m examples.granite COMMAND."""

import argparse
import itertools
import logging
import sys
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from examples.granite import tasks
from examples.granite.model import Granite


def parse(arguments: list[str] | None) -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--model", default=tasks.MODEL, help="a folder or a hub name (default: %(default)s)")
    common.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], help="of the MoE blocks")
    parser = argparse.ArgumentParser("python -m examples.granite", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    generate = commands.add_parser("generate", parents=[common], help="continue a prompt greedily")
    generate.add_argument("prompt")
    generate.add_argument("--tokens", type=int, default=32)
    perplexity = commands.add_parser("perplexity", parents=[common], help="measure perplexity on a text")
    perplexity.add_argument("--text", type=Path, default=tasks.TEXTS / "evaluation.txt")
    calibrate = commands.add_parser("calibrate", parents=[common], help="save each MoE block's inputs on a text")
    calibrate.add_argument("output", type=Path, help="a new safetensors file")
    calibrate.add_argument("--text", type=Path, default=tasks.TEXTS / "calibration.txt")
    options = parser.parse_args(arguments)
    if options.command == "generate" and not options.prompt:
        parser.error("the prompt is empty")
    if options.command == "calibrate" and (options.output.exists() or not options.output.parent.is_dir()):
        parser.error(f"{options.output} must be a new file in a folder that exists")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    folder = tasks.find_folder(options.model)
    tokenizer = tasks.load_tokenizer(folder)
    if options.command == "generate":
        model = Granite(folder, options.dtype)
        tokens = tasks.generate(model, tokenizer.encode(options.prompt).ids, options.tokens)
        ids = list(itertools.takewhile(lambda token: token != model.config["eos_token_id"], tokens))
        print(options.prompt + tokenizer.decode(ids))
        return
    text = tasks.windows(tokenizer, options.text)
    model, count = Granite(folder, options.dtype), sum(map(len, text))
    if options.command == "perplexity":
        print(f"Perplexity {tasks.perplexity(model, text):.2f} on {count} tokens.")
    else:
        save_file(tasks.collect_states(model, text), options.output)
        print(f"Saved {count} states for each layer in {options.output}.")


if __name__ == "__main__":
    logging.getLogger().setLevel(logging.WARNING)  # Paddle lowers it, which would print each request to the hub
    try:
        main()
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(str(error))
