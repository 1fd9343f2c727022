"""A decoder block.

Besides its attention, a Llama block is eight launches: norm, QKV, RoPE, output projection, add and
norm, gate and up, activation, and the down projection with its add. FP8 adds one to quantize the
attention's output, except when a GPU decodes heads of 128. Each post-norm is a launch, and so is
each add that cannot join a norm or a matmul. In a long 16-bit prompt, the activation joins the
matmul before it. No fusion reaches into the next block, so hooks between blocks see the same hidden
states as in the stock model.
"""

from typing import Any

from torch import Tensor, nn

from spotweld._blocks.decoder.mlp import DecoderMLP
from spotweld._blocks.decoder.paged import PagedLayers
from spotweld._blocks.linears import Activations
from spotweld._blocks.norms import add_and_normalize, normalize
from spotweld._blocks.specs import DecoderSpec
from spotweld._patching.modules import is_fusable, is_noop_dropout
from spotweld._patching.replacing import as_keywords, stock_defaults

_ATTENTION, _MLP = 0, 1


class DecoderBlock(nn.Module):
    _spec: DecoderSpec
    _modules: dict[str, Any]

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        """Takes the stock block's parameters, and passes them on to the attention as it does."""
        if arguments:
            options = as_keywords(type(self), arguments, options)
        options = dict(stock_defaults(type(self))) | options
        if self._spec.cross_attention:
            if options["encoder_hidden_states"] is not None:
                return super().forward(hidden_states, **options)
            del options["encoder_hidden_states"], options["encoder_attention_mask"]
        if not self._skips_to_last_token(options):
            return self._attend_and_feed_forward(hidden_states, hidden_states, options)
        last = self._attend_and_feed_forward(hidden_states, hidden_states[:, -1:], options)
        return last.repeat(1, hidden_states.shape[1], 1)  # The model expects its usual shape.

    def _skips_to_last_token(self, options: dict[str, Any]) -> bool:
        """The attention's shape cannot tell, as a hook may return one vector for all tokens."""
        cache = options.get("cache", options.get("past_key_values"))
        if not isinstance(cache, PagedLayers):
            return False
        return cache.skips_to_last_token(self._modules[self._spec.attention.name].layer_idx)

    def _attend_and_feed_forward(
        self, hidden_states: Tensor, residual: Tensor, options: dict[str, Any]
    ) -> Any:
        spec, modules = self._spec, self._modules
        # Each step rebinds `h`, which frees its input. The MLP is the block's peak of memory.
        attention, mlp = modules[spec.attention.name], modules[spec.mlp.name]
        multiplier = 1.0 if spec.residual_multiplier is None else spec.residual_multiplier(self)
        h: Any = self._normalize(spec.attention_norm, hidden_states, attention)
        if spec.attention.input_by_keyword:
            h = attention(hidden_states=h, **options)[0]
        else:
            h = attention(h, **options)[0]
        for module in self._modules_after(_ATTENTION):
            h = module(h)
        if multiplier == 1 and spec.mlp_norm is not None:
            residual, h = add_and_normalize(modules[spec.mlp_norm], h, residual, mlp)
        else:
            residual = residual.add(h, alpha=multiplier)
            h = self._normalize(spec.mlp_norm, residual, mlp)

        after_mlp = self._modules_after(_MLP)
        if is_fusable(mlp, DecoderMLP):
            h, activation = mlp.project_up(h)
            h = mlp.apply_gate(h, activation)
            if multiplier == 1 and not after_mlp:
                return mlp.project_down(h, residual)
            h = mlp.project_down(h)
        else:
            h = mlp(h)
        for module in after_mlp:
            h = module(h)
        return residual.add(h, alpha=multiplier)

    def _normalize(self, name: str | None, x: Tensor, sublayer: nn.Module) -> Activations:
        return x if name is None else normalize(self._modules[name], x, sublayer)

    def _modules_after(self, sublayer: int) -> list[nn.Module]:
        """What has work to do between a sublayer and its residual add."""
        norms, dropouts, modules = (
            self._spec.post_norms,
            self._spec.residual_dropouts,
            self._modules,
        )
        after = [] if norms is None else [modules[norms[sublayer]]]
        if dropouts is not None and not is_noop_dropout(modules[dropouts[sublayer]]):
            after.append(modules[dropouts[sublayer]])
        return after
