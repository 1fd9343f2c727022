"""The models that are timed, with random weights. The default sizes are the real ones."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Wan:
    """Wan 2.2 TI2V 5B, on one denoising step."""

    package: ClassVar[str] = "diffusers"
    name: ClassVar[str] = "Wan 2.2 5B"

    layers: int = 30
    heads: int = 24
    head_dim: int = 128
    ffn_width: int = 14336
    channels: int = 48
    text_width: int = 4096
    text_tokens: int = 512
    grid: tuple[int, int, int] = (31, 22, 40)
    """The frames, height and width in tokens. The default is 121 frames at 1280 x 704."""
    from_image: bool = False
    """Whether the first frame is given, in which case it has a timestep of its own."""

    def __str__(self) -> str:
        source = "an image" if self.from_image else "text"
        return f"{self.name}, {math.prod(self.grid)} tokens from {source}"

    def build(self, device: torch.device) -> Any:
        """Gives each parameter the dtype that `from_pretrained` would, when asked for BF16."""
        from diffusers import WanTransformer3DModel

        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.bfloat16)
        try:
            with device:
                model = WanTransformer3DModel(
                    num_layers=self.layers,
                    num_attention_heads=self.heads,
                    attention_head_dim=self.head_dim,
                    ffn_dim=self.ffn_width,
                    in_channels=self.channels,
                    out_channels=self.channels,
                    text_dim=self.text_width,
                )
        finally:
            torch.set_default_dtype(default)
        for name, parameter in model.named_parameters():
            if set(name.split(".")) & set(model._keep_in_fp32_modules):
                parameter.data = parameter.data.float()
        return model.eval()

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        frames, height, width = self.grid
        with device:
            latents = torch.randn(1, self.channels, frames, 2 * height, 2 * width)
            text = torch.randn(1, self.text_tokens, self.text_width)
            timestep = torch.full((1, math.prod(self.grid)), 500.0)
        if self.from_image:
            timestep[:, : height * width] = 0
        return {
            "hidden_states": latents.bfloat16(),
            "timestep": timestep,
            "encoder_hidden_states": text.bfloat16(),
        }

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        sample: Tensor = model(**inputs).sample
        return sample

    def compile(self, model: Any) -> Any:
        """Compiles the repeated block. diffusers does that in place, so it gets a copy."""
        model = copy.deepcopy(model)
        model.compile_repeated_blocks(dynamic=False, fullgraph=True)
        return model


@dataclass(frozen=True)
class Qwen3:
    """Qwen3-8B. Its forward pass is a prefill."""

    package: ClassVar[str] = "transformers"
    name: ClassVar[str] = "Qwen3-8B"

    layers: int = 36
    width: int = 4096
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    ffn_width: int = 12288
    vocabulary: int = 151936
    prefill_tokens: int = 8192

    def __str__(self) -> str:
        return f"{self.name}, prefill of {self.prefill_tokens} tokens"

    def config(self) -> Any:
        """The model has no end-of-text token, so `generate` never stops early."""
        from transformers import Qwen3Config

        return Qwen3Config(
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim,
            intermediate_size=self.ffn_width,
            vocab_size=self.vocabulary,
            tie_word_embeddings=False,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
            initializer_range=self.width**-0.5,
        )

    def build(self, device: torch.device) -> Any:
        from transformers import AutoModelForCausalLM

        auto: Any = AutoModelForCausalLM
        config = self.config()
        with device:
            model = auto.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        # Embeddings far smaller than the layers' outputs would magnify every rounding error.
        torch.nn.init.normal_(model.get_input_embeddings().weight)
        return model.eval()

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        return {
            "input_ids": torch.randint(self.vocabulary, (1, self.prefill_tokens), device=device)
        }

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = model(**inputs, use_cache=True, logits_to_keep=1).logits
        return logits

    def compile(self, model: Any) -> Any:
        """Compiles the whole model, since its layers each index the cache and share no graph."""
        compiled = torch.compile(model, dynamic=False, fullgraph=True)
        # When compiled, transformers builds an explicit causal mask, which slows attention down.
        # Handing it a ready-made mask of None keeps the causal kernel that the eager model uses.
        return partial(compiled, attention_mask={"full_attention": None})


Architecture = Wan | Qwen3
