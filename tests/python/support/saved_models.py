"""A tiny tokenizer and Wan pipeline with random weights, for code that calls `from_pretrained`."""

import diffusers
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def make_tokenizer(**options):
    """A token for each byte, so that any character past ASCII spans several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", pad_token="<|endoftext|>", **options
    )


def save_wan(folder, variant="1.3B", in_channels=16):
    def make_transformer():
        sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "ffn_dim": 256, "text_dim": 32}
        return diffusers.WanTransformer3DModel(
            num_layers=2, in_channels=in_channels, rope_max_seq_len=32, **sizes
        )

    text = transformers.UMT5Config(
        vocab_size=257, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    diffusers.WanPipeline(
        tokenizer=make_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=make_transformer(),
        transformer_2=make_transformer() if variant == "A14B" else None,
        boundary_ratio=0.875 if variant == "A14B" else None,
        expand_timesteps=variant == "5B",
    ).save_pretrained(folder)
