"""The `paddle-moe-ops` command."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from paddle_moe_ops.cli import bench, chat, finetune, generate, info, perplexity, quantize

PROGRAM = "paddle-moe-ops"


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. A wrong command line exits with 2, as argparse does."""
    parser = argparse.ArgumentParser(PROGRAM, description="Quantise, run, tune and measure Mixture-of-Experts models.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for module in (quantize, generate, chat, perplexity, finetune, info, bench):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    logging.getLogger().setLevel(logging.WARNING)  # Paddle lowers it, which would print each request to the hub
    try:
        options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except BrokenPipeError:  # as from `| head`; Python would complain again when it closes the stream
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError as error:
        return _fail(f"out of memory: {error}" if str(error) else "out of memory")
    except (ValueError, ImportError, ArithmeticError) as error:
        return _fail(str(error))
    return 0


def _fail(message: str, status: int = 1) -> int:
    print(f"{PROGRAM}: {' '.join(message.split())}", file=sys.stderr)
    return status
