"""Streams text from an accelerated Llama, Mistral, Qwen2, Qwen3 or GPT-2 model.

On a GPU, each token after the first is one replay of a CUDA graph that holds the model and the
sampler. Needs the packages transformers and accelerate.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, StaticLayer

import spotweld

QUANT = {"fp8-group": spotweld.FP8_GROUP, "fp8-row": spotweld.FP8_ROW}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
    add("--prompt", default="Explain how spot welding works.")
    add("--max-new-tokens", type=int, default=256)
    add("--temperature", type=float, default=0.7, help="0 is greedy")
    add("--top-k", type=int, default=50, help="0 keeps every token")
    add("--top-p", type=float, default=0.9)
    add("--seed", type=int, default=0)
    add("--quant", choices=QUANT, help="run the blocks' linear layers in FP8")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--eager", action="store_true", help="use no CUDA graph")
    args = parser.parse_args(argv)
    if args.model.startswith(("/", ".")) and not Path(args.model).is_dir():
        parser.error(f"there is no folder {args.model}")
    if args.max_new_tokens < 1:
        parser.error(f"--max-new-tokens must be at least 1, got {args.max_new_tokens}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    return args


def capture(step: Callable[[], None]) -> Callable[[], None]:
    """Runs `step` once, and returns a function that replays it as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # Allocates the cache and sets up the libraries, which a replay must not do again.
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


@torch.no_grad()
def decode(
    model: Any, prompt: list[int], count: int, graph: bool, **sampling: Any
) -> Iterator[int]:
    """Yields `count` tokens. A graph replay runs no Python, so all state lives in tensors."""
    # For a sliding-window model, StaticCache makes layers that count tokens in Python, which a
    # graph cannot replay. StaticLayer counts on the device, and the mask still applies the window.
    layers = range(model.config.num_hidden_layers)
    cache = Cache(layers=[StaticLayer(len(prompt) + count) for _ in layers])
    token, position = (torch.zeros(1, 1, dtype=torch.int64, device=model.device) for _ in range(2))

    def feed(ids: torch.Tensor, positions: torch.Tensor) -> None:
        logits = model(
            ids, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1
        ).logits
        position.copy_(positions[:, -1:] + 1)
        spotweld.sample(logits, **sampling, offset=position, out=token)

    def step() -> None:
        feed(token, position)

    advance = capture(step) if graph else step
    cache.reset()  # Discards the warm-up step. The prompt overwrites `token` and `position`.
    ids = torch.tensor([prompt], device=model.device)
    feed(ids, torch.arange(len(prompt), device=model.device)[None])
    yield int(token)
    for _ in range(count - 1):
        advance()
        yield int(token)


def can_capture(model: Any) -> bool:
    # These kinds of RoPE read the position on the host, to choose their frequencies.
    rope = getattr(model.config, "rope_parameters", None) or {}
    return model.device.type == "cuda" and rope.get("rope_type") not in ("dynamic", "longrope")


def run(args: argparse.Namespace) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=getattr(torch, args.dtype), device_map=args.device
    )
    spotweld.accelerate(model, quant=QUANT.get(args.quant))
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer(args.prompt)["input_ids"]

    limit = model.config.max_position_embeddings
    if not 0 < len(prompt) < limit:
        raise ValueError(f"the prompt must have 1 to {limit - 1} tokens, got {len(prompt)}")
    count = min(args.max_new_tokens, limit - len(prompt))
    eos = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos])}
    sampling = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
    graph = can_capture(model) and not args.eager

    # A character can span several tokens, and the stream holds it back until it is whole.
    text = DecodeStream(prompt, skip_special_tokens=True)
    times = []
    for token in decode(model, prompt, count, graph, **sampling):
        times.append(time.perf_counter())
        if token in stops:
            break
        print(text.step(tokenizer.backend_tokenizer, token) or "", end="", flush=True)
    print()

    if len(prompt) + len(times) == limit:
        print(f"Reached the model's limit of {limit} positions.", file=sys.stderr)
    if len(times) > 1:
        rate = (len(times) - 1) / (times[-1] - times[0])
        how = "in a CUDA graph" if graph else f"eagerly on {args.device}"
        print(f"{len(times)} tokens, decoded at {rate:.1f} tokens/s {how}", file=sys.stderr)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    try:
        run(args)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]  # The rest can list every known architecture.
        sys.exit(f"Cannot generate with {args.model}: {reason}")


if __name__ == "__main__":
    main()
