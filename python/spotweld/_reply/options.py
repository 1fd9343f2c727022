"""The command's options, and what they mean to `generate`."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from spotweld import FP8_GROUP, FP8_ROW

QUANT = {"fp8-group": FP8_GROUP, "fp8-row": FP8_ROW}


def _number(kind: type, expected: str, accepts: Callable[[Any], bool]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        try:
            if accepts(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {expected}, got {text}")

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add("prompt", help="the text to reply to, or - to read it from stdin")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--system", metavar="TEXT", help="a system message")
    form("--raw", action="store_true", help="continue the prompt, with no chat template")
    count = _number(int, "an integer above 0", lambda n: n > 0)
    add("--max-new-tokens", type=count, default=512, metavar="N", help="default: %(default)s")
    add("--compare", action="store_true", help="run the stock model first, and give the speed-up")
    add("--quant", choices=QUANT, help="run the blocks' linear layers in FP8")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: the checkpoint's")
    add("--device", choices=["cuda", "cpu"], help="default: cuda, if Spotweld can use a GPU")

    add = parser.add_argument_group(
        "sampling",
        "The defaults are the model's own. A temperature above 0, top-k, top-p or min-p turns"
        " sampling on.",
    ).add_argument
    temperature = _number(float, "a number from 0 up", lambda x: 0 <= x < math.inf)
    fraction = _number(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)
    penalty = _number(float, "a number above 0", lambda x: 0 < x < math.inf)
    whole = _number(int, "an integer from 0 to 2**63 - 1", lambda n: 0 <= n < 2**63)
    add("--temperature", type=temperature, metavar="T", help="0 always takes the likeliest token")
    add("--top-k", type=whole, metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    add("--top-p", type=fraction, metavar="P", help="keep the likeliest tokens that add up to P")
    add("--min-p", type=fraction, metavar="P", help="drop tokens under P times the likeliest")
    add("--repetition-penalty", type=penalty, metavar="R", help="1 is none")
    add("--seed", type=whole, metavar="N", help="makes the reply repeatable")


def sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords of `generate` that replace the model's defaults."""

    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(arguments, name)) is not None}

    penalty = given("repetition_penalty")
    if arguments.temperature == 0:
        return penalty | {"do_sample": False}
    if filters := given("temperature", "top_k", "top_p", "min_p"):
        return penalty | filters | {"do_sample": True}
    return penalty
