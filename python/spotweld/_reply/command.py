"""Loads a model, accelerates it, and has it reply. Only the reply goes to stdout."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import spotweld
from spotweld._core import native
from spotweld._reply.options import QUANT, sampling
from spotweld._reply.printer import Printer


def _device(asked: str | None) -> str:
    usable = torch.cuda.is_available() and native.BUILD["cuda_version"]
    if asked == "cuda" and not usable:
        reason = "this build is CPU-only" if torch.cuda.is_available() else "PyTorch sees no GPU"
        raise ValueError(f"generate: cannot use --device cuda, as {reason}")
    return asked or ("cuda" if usable else "cpu")


def _load(name: str, dtype: str | None) -> tuple[Any, Any]:
    """Returns the model and its tokenizer."""
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise ValueError(f"generate: there is no folder {name}")
    if find_spec("transformers") is None:
        raise ValueError("generate: needs transformers (pip install transformers)")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    options = {"trust_remote_code": False}  # Otherwise transformers would ask on stdin.
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto", **options)
        return model, AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # Each file has its own parser, with errors of its own.
        reason = str(error).strip().partition("\n")[0]  # The rest can list every architecture.
        raise ValueError(f"generate: cannot load {name}: {reason}") from None


def _encode(arguments: argparse.Namespace, tokenizer: Any) -> list[int]:
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if arguments.raw or not tokenizer.chat_template:
        if arguments.system is not None:
            raise ValueError(
                f"generate: --system needs a chat template, and {arguments.model} has none"
            )
        return list(tokenizer.encode(text))
    from jinja2 import TemplateError

    turns = {"system": arguments.system, "user": text}
    chat = [{"role": role, "content": words} for role, words in turns.items() if words is not None]
    try:
        return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    except TemplateError as error:
        raise ValueError(f"generate: the model's chat template refuses this: {error}") from None


def _token_limit(asked: int, model: Any, prompt: list[int]) -> tuple[int, str]:
    """Returns how many tokens the reply may have, and what sets that limit."""
    if not prompt:
        raise ValueError("generate: the prompt has no tokens")
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", sys.maxsize)
    if len(prompt) >= positions:
        raise ValueError(
            f"generate: the prompt must have under {positions} tokens, got {len(prompt)}"
        )
    if asked <= positions - len(prompt):
        return asked, "--max-new-tokens"
    return positions - len(prompt), f"the model's limit of {positions} positions"


def _generate(arguments: argparse.Namespace) -> None:
    device = _device(arguments.device)
    model, tokenizer = _load(arguments.model, arguments.dtype)
    prompt = _encode(arguments, tokenizer)
    count, limit = _token_limit(arguments.max_new_tokens, model, prompt)
    ids = torch.tensor([prompt], device=device)
    options = sampling(arguments) | {
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": count,
        "use_cache": True,  # Many fine-tuned checkpoints still have it off from their training.
    }
    model.to(device)

    def reply(label: str) -> float | None:
        if arguments.seed is not None:
            torch.manual_seed(arguments.seed)
        printer = Printer(tokenizer)
        model.generate(ids, streamer=printer, num_beams=1, num_return_sequences=1, **options)
        cut = f"; reached {limit}" if printer.count == count else ""
        print(f"{label} on {device}: {printer.summary()}{cut}", file=sys.stderr)
        return printer.rate

    stock = reply("Stock transformers") if arguments.compare else None
    spotweld.accelerate(model, quant=QUANT.get(arguments.quant))
    ours = reply("Spotweld")
    if stock and ours:
        print(f"Speed-up: {ours / stock:.2f}x", file=sys.stderr)


def run(arguments: argparse.Namespace) -> None:
    try:
        _generate(arguments)
    except torch.OutOfMemoryError:
        raise ValueError(
            f"generate: {arguments.model} and its text do not fit in the GPU's free memory"
        ) from None
