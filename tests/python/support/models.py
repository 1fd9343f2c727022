"""Small models with random weights, and a count of the operators that a model calls."""

import copy
import inspect
import re
from collections import Counter
from contextlib import ExitStack, contextmanager

import pytest
import torch
import transformers
from diffusers import WanTransformer3DModel
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.finegrained_fp8 import FP8Linear

import spotweld
from spotweld import _models
from spotweld._blocks.specs import DecoderSpec

LAYERS = 3
DECODERS = {
    re.sub("(Text)?(DecoderLayer|Block)", "", spec.block): spec
    for spec in _models.SPECS
    if isinstance(spec, DecoderSpec)
}
"""Each language model of the registry, by the prefix of its config class."""
LLMS = list(DECODERS)
LLAMAS = ["Llama", "Mistral", "Qwen2", "Qwen3"]
QUANTS = {"plain": None, "group": spotweld.FP8_GROUP, "row": spotweld.FP8_ROW}
VOCABULARY = 200
IMAGE_TOKEN = VOCABULARY
"""The models that see images have this one token more."""

_WINDOWS = {"sliding_window": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [12, 10, 10]}}
_GEMMA = _WINDOWS | {"query_pre_attn_scalar": 32}
_FEATURES = {
    "Gemma2": _GEMMA | {"attn_logit_softcapping": 2.0},
    "Gemma3": _GEMMA | {"sliding_window_pattern": 2},
    "Granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    "Ministral3": {
        "max_position_embeddings": 64,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 16.0,
            "original_max_position_embeddings": 4,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "Ministral": _WINDOWS,
    "Olmo3": _WINDOWS,
    "Phi3": {"partial_rotary_factor": 0.75},
    "Qwen2VL": _MROPE,
    "Qwen2_5_VL": _MROPE,
    "Qwen3VL": _MROPE,
    "SmolLM3": {"no_rope_layer_interval": 2},
}
"""Options that make a family's own features matter in a few layers and tokens."""

_QWEN_TOWER = {"depth": 1, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
_MERGED_TOWER = _QWEN_TOWER | {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 256}
_VISION_TOWERS = {
    "Gemma3": {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    | {"num_attention_heads": 2, "image_size": 8, "patch_size": 2},
    "Qwen2VL": _QWEN_TOWER | {"embed_dim": 32, "hidden_size": 256},
    "Qwen2_5_VL": _MERGED_TOWER | {"window_size": 8},
    "Qwen3VL": _MERGED_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
}
VLMS = list(_VISION_TOWERS)


def _stir(model):
    """Norms start as ones and biases as zeros, which would hide a mix-up."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or "scale_shift_table" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def _text_config(name, options):
    sizes = {"hidden_size": 256, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
    if name == "GPT2":
        sizes["max_position_embeddings"] = 64
    else:
        sizes |= {"num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 384}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    kind = getattr(transformers, f"{name}TextConfig" if name in VLMS else f"{name}Config")
    config = kind(**sizes | tokens | copy.deepcopy(_FEATURES.get(name, {})) | options)
    config.initializer_range = 0.8 / config.hidden_size**0.5
    return config


def make_llm(name, device="cpu", dtype=torch.float32, **options):
    """A Qwen-VL comes with its vision tower, as it has no class for text alone."""
    if name.endswith("VL"):
        return make_vlm(name, device, dtype, **options)
    config = _text_config(name, options)
    with torch.device(device):
        return _stir(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype))


def make_vlm(name, device="cpu", dtype=torch.float32, **options):
    text = _text_config(name, {"vocab_size": VOCABULARY + 1} | options)
    images = {"image_token_id": IMAGE_TOKEN}
    if name == "Gemma3":
        images = {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 4}
    config = getattr(transformers, f"{name}Config")(
        text_config=text, vision_config=dict(_VISION_TOWERS[name]), **images
    )
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    if name == "Gemma3":  # It starts as zeros, which would make all images alike.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return _stir(model)


def make_image_prompt(name, device="cpu"):
    """Two rows of nine tokens, of which four stand for an image. The first row is padded."""
    tokens = make_tokens(2, 9, device)
    tokens[0, :2], tokens[:, 3:7] = 0, IMAGE_TOKEN
    inputs = {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
    kinds = (tokens == IMAGE_TOKEN).long()
    if name == "Gemma3":
        pixels = torch.randn(2, 3, 8, 8, device=device)
        return inputs | {"pixel_values": pixels, "token_type_ids": kinds}
    grids = torch.tensor([[1, 4, 4]] * 2, device=device)
    pixels = torch.randn(32, 12, device=device)
    return inputs | {"pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": kinds}


def require_pretrained(name):
    try:
        hf_hub_download(name, "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip(f"{name} is not cached, and the Hugging Face Hub cannot be reached")
    return name


def make_tokens(batch=2, length=7, device="cpu"):
    return torch.randint(1, VOCABULARY, (batch, length), device=device)


PADDINGS = {
    "none": ["111111111", "111111111", "111111111"],
    "left": ["000111111", "111111111", "000000001"],
    "right": ["111111000", "111111111", "011000000"],
    "middle": ["011001111", "111111111", "101010011"],
}


def make_padded(padding, device="cpu"):
    """The inputs of a batch of three rows of nine tokens."""
    mask = torch.tensor([[int(bit) for bit in row] for row in PADDINGS[padding]], device=device)
    return {"input_ids": make_tokens(3, 9, device) * mask, "attention_mask": mask}


def generated(model, inputs, steps=4, **options):
    """The logits of each step of greedy decoding, on transformers' own loop."""
    options["custom_generate"] = inspect.unwrap(transformers.GenerationMixin._sample)
    options |= {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    output = model.generate(**inputs, max_new_tokens=steps, disable_compile=True, **options)
    return torch.stack(output.logits)


class PassingMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def make_wan(device="cpu", **options):
    sizes = {"num_attention_heads": 4, "attention_head_dim": 24, "ffn_dim": 128, "text_dim": 32}
    with torch.device(device):
        return _stir(
            WanTransformer3DModel(num_layers=LAYERS, rope_max_seq_len=32, **sizes | options)
        )


def make_wan_inputs(per_token=True, device="cpu", dtype=torch.float32):
    return {
        "hidden_states": torch.randn(2, 16, 3, 8, 6, device=device).to(dtype),
        "timestep": 1000 * torch.rand((2, 3 * 4 * 3) if per_token else (2,), device=device),
        "encoder_hidden_states": torch.randn(2, 7, 32, device=device).to(dtype),
    }


def error(actual, expected):
    expected = expected.float()
    return float((actual.float().to(expected.device) - expected).norm() / expected.norm())


def with_softcap(stock):
    """transformers' SDPA ignores Gemma 2's soft cap, so its eager attention is the reference."""
    if stock.config.model_type == "gemma2":
        stock.set_attn_implementation("eager")
    return stock


def blocks_of(model):
    names = tuple(spec.block for spec in _models.SPECS)
    return [module for module in model.modules() if type(module).__name__.endswith(names)]


@contextmanager
def calls_by_block(model):
    """Gives a Counter of our operators' names for each block, filled as the model runs."""
    counts = {block: Counter() for block in blocks_of(model)}
    running = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "spotweld" and running:
                counts[running[-1]][function.overloadpacket.__name__] += 1
            return function(*args, **(kwargs or {}))

    with ExitStack() as stack:
        for block in counts:
            stack.enter_context(block.register_forward_pre_hook(lambda m, _: running.append(m)))
            stack.enter_context(block.register_forward_hook(lambda *_: running.clear()))
        stack.enter_context(Mode())
        yield list(counts.values())


class OurCalls(TorchDispatchMode):
    """Counts the calls of each of our operators."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "spotweld":
            self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))

    def of(self, kind):
        return sum(count for operator, count in self.counts.items() if kind in operator)


def run_and_count(model, inputs):
    """The logits or the sample, and each block's calls. `inputs` is token ids, or keywords."""
    with calls_by_block(model) as calls:
        output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return output[0], calls


def launches(name, fp8=False):
    """Our operators' calls in each block of a language model, for a few tokens."""
    shared = {"attention": 1} | ({"scaled_mm": 4, "quantize": 1} if fp8 else {"linear": 4})
    if name == "GPT2":
        return [{"layernorm": 1, "add_layernorm": 1, **shared}] * LAYERS
    norms = {"rmsnorm": 3 if name in ("Gemma2", "Gemma3", "Glm4") else 1, "add_rmsnorm": 1}
    if name in ("Granite", "Olmo2", "Olmo3"):
        norms = {"rmsnorm": 2}
    if fp8 and name.startswith("Olmo"):  # It has no norm before a sublayer to do the quantizing.
        shared["quantize"] = 3
    calls = norms | shared | {"geglu" if name.startswith("Gemma") else "swiglu": 1}
    rope = {"qk_norm_rope" if DECODERS[name].attention.qk_norm else "apply_rotary_pos_emb": 1}
    return [calls if (name, layer) == ("SmolLM3", 1) else calls | rope for layer in range(LAYERS)]


def row_operators(calls):
    """Each block's calls, without those that depend on the sizes: matmuls and attention."""
    chosen = ("linear", "gelu", "attention", "paged_attention")
    return [{name: n for name, n in block.items() if name not in chosen} for block in calls]


def fp8_layers(model):
    kind = spotweld.nn.QuantizedLinear
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def fake_quantized(model, quant):
    """The stock model, with its linears' weights and inputs rounded as FP8 would round them."""

    def rounded(tensor, scheme):
        return spotweld.dequantize(spotweld.quantize(tensor, scheme), tensor.dtype)

    scheme = spotweld.FP8_BLOCK if quant == spotweld.FP8_GROUP else quant
    for name, layer in model.named_modules():
        if name.endswith(("_proj", "c_attn", "c_fc")) and "visual" not in name:
            weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.t()
            weight.copy_(rounded(weight, scheme))
            of_x = spotweld.FP8_GROUP if name.endswith(("c_attn", "c_fc")) else quant
            layer.register_forward_pre_hook(lambda _, xs, of_x=of_x: rounded(xs[0], of_x))
    return model


def as_fp8_checkpoint(model, block_size=(128, 128), scale_fmt="float"):
    """What `from_pretrained` gives on a GPU. The model keeps the values that they stand for."""
    loaded = copy.deepcopy(model)
    scale_dtype = torch.float8_e8m0fnu if scale_fmt == "ue8m0" else torch.float32
    scheme = spotweld.Scheme(torch.float8_e4m3fn, block_size or (0, 0), scale_dtype)
    for name, plain in model.named_modules():
        if name.endswith("_proj"):
            q = spotweld.quantize(plain.weight, scheme)
            layer = FP8Linear(*plain.weight.shape[::-1], block_size, scale_fmt=scale_fmt)
            layer.weight.copy_(q.data)
            layer.weight_scale_inv.copy_(q.scale.reshape(layer.weight_scale_inv.shape))
            plain.weight.copy_(spotweld.dequantize(q))
            loaded.set_submodule(name, layer)
    return loaded
