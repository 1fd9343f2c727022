"""Drawing tokens from logits, exactly and without sorting them."""

from spotweld.sampling._distribution import process_logits, sampling_distribution
from spotweld.sampling._draw import (
    SampleInfo,
    SampleInfoWithTop,
    sample,
    sample_with_info,
    top_k_sampling,
    top_p_sampling,
)
from spotweld.sampling._masks import pack_token_mask
from spotweld.sampling._speculation import verify_draft

__all__ = [
    "SampleInfo",
    "SampleInfoWithTop",
    "pack_token_mask",
    "process_logits",
    "sample",
    "sample_with_info",
    "sampling_distribution",
    "top_k_sampling",
    "top_p_sampling",
    "verify_draft",
]
