"""The `spotweld` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from spotweld._core.info import describe
from spotweld._reply import command, options
from spotweld.bench import cli as bench


def _info(arguments: argparse.Namespace) -> None:
    for key, value in describe().items():
        print(f"{key:<9} {value}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="spotweld", description="Fused inference operators.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands.add_parser("info", help="print the build and the back ends in use").set_defaults(
        run=_info
    )
    generate = commands.add_parser("generate", help="stream a language model's reply to a prompt")
    generate.set_defaults(run=command.run)
    options.add_arguments(generate)
    timer = commands.add_parser("bench", help="time the operators beside their peers")
    timer.set_defaults(run=bench.run)
    bench.add_arguments(timer)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as `head` does, and Python would fail again to flush stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
