"""Small models with random weights, and a count of the operators that a model calls."""

import copy
from collections import Counter
from contextlib import ExitStack, contextmanager

import torch
import transformers
from diffusers import WanTransformer3DModel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.finegrained_fp8 import FP8Linear

import spotweld
from spotweld import _models
from spotweld._blocks.specs import DecoderSpec

LAYERS = 3
DECODERS = {
    spec.name.replace("-", ""): spec for spec in _models.SPECS if isinstance(spec, DecoderSpec)
}
"""Each language model of the registry, by the prefix of its config class."""
LLMS = list(DECODERS)
LLAMAS = [name for name, spec in DECODERS.items() if spec.attention.rope]
QUANTS = {"plain": None, "group": spotweld.FP8_GROUP, "row": spotweld.FP8_ROW}
VOCABULARY = 200


def _stir(model):
    """Norms start as ones and biases as zeros, which would hide a mix-up."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or "scale_shift_table" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def make_llm(name, device="cpu", dtype=torch.float32, **options):
    sizes = {"hidden_size": 256, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
    if name == "GPT2":
        sizes["max_position_embeddings"] = 64
    else:
        sizes |= {"num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 384}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = getattr(transformers, f"{name}Config")(**sizes | tokens | options)
    config.initializer_range = 0.8 / config.hidden_size**0.5
    with torch.device(device):
        return _stir(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype))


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
    """The logits of each step of greedy decoding."""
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


def fp8_layers(model):
    kind = spotweld.nn.QuantizedLinear
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def fake_quantized(model, quant):
    """The stock model, with its linears' weights and inputs rounded as FP8 would round them."""

    def rounded(tensor, scheme):
        return spotweld.dequantize(spotweld.quantize(tensor, scheme), tensor.dtype)

    scheme = spotweld.FP8_BLOCK if quant == spotweld.FP8_GROUP else quant
    for name, layer in model.named_modules():
        if name.endswith(("_proj", "c_attn", "c_fc")):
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
