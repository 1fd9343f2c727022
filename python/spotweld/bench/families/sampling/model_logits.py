"""The logits of a small pretrained model, which are far from independent draws.

Its vocabulary is roughly in order of frequency, so the likely tokens crowd into the low ids. The
nucleus of a top-p of 0.9 ranges from one token to several hundred.

The benchmark downloads nothing. It has these cases after `hf download` of the model.
"""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152
_ROWS = 48
_TEXT = (
    "The lighthouse keeper climbed the stairs each evening, long after the ships had stopped "
    "coming. One night he found a letter under the door. It asked him to explain, in plain words, "
    "why the sea is salty, and to write a Python function that returns the first 10 prime numbers."
)


def is_available() -> bool:
    if find_spec("transformers") is None:
        return False
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(MODEL, "model.safetensors"), str)


@cache
def logits() -> Tensor:
    """Returns the BF16 logits of the text's last positions."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    ids = tokenizer(_TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, local_files_only=True)
    with torch.no_grad():
        rows: Tensor = model(ids).logits[0, -_ROWS:]
    return rows.bfloat16()
