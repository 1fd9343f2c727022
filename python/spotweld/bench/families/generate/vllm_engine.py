"""The program that holds one vLLM engine. It runs by itself, and imports nothing of Spotweld.

Its argument is the keywords of `vllm.LLM`, in JSON. It writes a line of JSON once the engine has
started, and one for each request that it then reads: `{"seconds": ...}` or `{"error": ...}`.
"""

import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any


def _serve(keywords: dict[str, Any]) -> Iterator[float]:
    """Yields the seconds that starting took, and then those of each request."""
    start = time.perf_counter()
    from vllm import LLM, SamplingParams

    engine = LLM(**keywords)
    yield time.perf_counter() - start
    for line in sys.stdin:
        prompts, count = json.loads(line)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        replies = engine.generate(requests, greedy, use_tqdm=False)
        seconds = time.perf_counter() - start
        lengths = {len(reply.outputs[0].token_ids) for reply in replies}
        assert lengths == {count}, f"it gave {min(lengths)} tokens, not {count}"
        yield seconds


def main() -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)  # vLLM logs to stdout.
        try:
            for seconds in _serve(json.loads(sys.argv[1])):
                print(json.dumps({"seconds": seconds}), file=answers)
        except Exception as error:
            traceback.print_exc()
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=answers)


if __name__ == "__main__":
    main()
