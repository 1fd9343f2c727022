"""A pre-norm decoder block.

Besides its attention, a Llama block is eight launches: norm, QKV, RoPE, output projection, add and
norm, gate and up, activation, and the down projection with its add. FP8 adds one, to quantize the
attention's output. No fusion reaches into the next block, so hooks between blocks see the same
hidden states as in the stock model.
"""

from typing import Any

from torch import Tensor, nn

from spotweld._blocks.decoder.mlp import DecoderMLP
from spotweld._blocks.norms import add_and_normalize, normalize
from spotweld._blocks.specs import DecoderSpec
from spotweld._patching.modules import is_fusable
from spotweld._patching.replacing import as_keywords, stock_defaults


class DecoderBlock(nn.Module):
    _spec: DecoderSpec
    _modules: dict[str, Any]

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        """Takes the stock block's parameters, and passes them on to the attention as it does."""
        spec, modules = self._spec, self._modules
        if arguments:
            options = as_keywords(type(self), arguments, options)
        options = dict(stock_defaults(type(self))) | options
        if spec.cross_attention:
            if options["encoder_hidden_states"] is not None:
                return super().forward(hidden_states, **options)
            del options["encoder_hidden_states"], options["encoder_attention_mask"]

        # Each step rebinds `h`, which frees its input. The MLP is the block's peak of memory.
        attention, mlp = modules[spec.attention.name], modules["mlp"]
        h: Any = normalize(modules[spec.attention_norm], hidden_states, attention)
        if spec.attention.input_by_keyword:
            h = attention(hidden_states=h, **options)[0]
        else:
            h = attention(h, **options)[0]
        residual, h = add_and_normalize(modules[spec.mlp_norm], h, hidden_states, mlp)
        if not is_fusable(mlp, DecoderMLP):
            return residual + mlp(h)
        h, activation = mlp.project_up(h)
        h = mlp.apply_gate(h, activation)
        return mlp.project_down(h, residual)
