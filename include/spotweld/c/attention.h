/* Scaled dot-product attention, over plain tensors or a paged cache. attention.hpp has the formula,
 * the limits and what is promised about a result's bits.
 *
 * Lengths, offsets and page ids are int32 or int64, and stay on the device. A value out of range is
 * an error (see spotweld_check).
 *
 * `scratch` is a contiguous, 16-byte aligned vector of uint8, with at least as many bytes as the
 * operator's scratch query gives. */
#ifndef SPOTWELD_C_ATTENTION_H
#define SPOTWELD_C_ATTENTION_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include "base.h"
#include "kv_cache.h"
#include "quant.h"

SPOTWELD_BEGIN_C_API

/** A flag that hides the keys after a query's position. */
enum { SPOTWELD_ATTENTION_CAUSAL = 1 };

/** A sliding window. A query at position p sees the keys from p - left to p + right, inclusive. -1
 * is no limit. */
typedef struct SpotweldWindow {
  int64_t left;
  int64_t right;
} SpotweldWindow;

/** Which keys a query sees, and how they are scored. Queries are aligned with the last keys of
 * their sequence, so query i of Q is at position i + K - Q among K keys. */
typedef struct SpotweldAttentionOptions {
  uint32_t flags; /**< Any of the SPOTWELD_ATTENTION_ bits. */
  float scale;    /**< Multiplies q . k. 0 stands for 1 / sqrt(D). */
  float softcap;  /**< A c that replaces each scaled score s with c * tanh(s / c). 0 is none. */
  const SpotweldWindow* window; /**< Optional. */
  /** Optional: [heads]. A sink is one more logit for its head, which is not scaled and has no
   * value. */
  const SpotweldTensor* sinks;
} SpotweldAttentionOptions;

typedef struct SpotweldAttentionResult {
  /** A plain output has the dtype and the shape of q, but the width of v. A quantized one has the
   * heads joined into rows of heads * Dv, and needs no `scratch` of its own. */
  SpotweldOutput out;
  /** Optional: float32, in the shape of q without D. It gets the natural log-sum-exp of each
   * query's scores. */
  const SpotweldTensor* lse;
} SpotweldAttentionResult;

/** Where the sequences of spotweld_attention begin and end. Every member is optional. */
typedef struct SpotweldAttentionSequences {
  /** [B + 1] each, for packed tensors. Sequence b has the tokens from offset b up to offset b + 1.
   * The offsets start at 0, and queries after the last one give zeros. */
  const SpotweldTensor* cu_seqlens_q;
  const SpotweldTensor* cu_seqlens_k;
  const SpotweldTensor* key_lengths; /**< [B]. A sequence ends after this many of its keys. */
  const SpotweldTensor* key_starts;  /**< [B]. A sequence begins at this key. */
} SpotweldAttentionSequences;

typedef int32_t SpotweldAttentionPrecision;
enum {
  SPOTWELD_PRECISION_FULL = 0,
  /** Lets the call use Hopper's 8-bit tensor cores, at an error of a few percent. */
  SPOTWELD_PRECISION_FP8 = 1
};

/** Sets `bytes` to the scratch that spotweld_attention needs for these arguments. The tensors need
 * no memory yet. */
SpotweldStatus spotweld_attention_scratch_bytes(const SpotweldTensor* q, const SpotweldTensor* k,
                                                const SpotweldTensor* v,
                                                const SpotweldAttentionSequences* sequences,
                                                SpotweldAttentionPrecision precision,
                                                const SpotweldAttentionResult* result,
                                                size_t* bytes);

/** Computes softmax(scale * q . k) . v over a batch of sequences.
 *
 * `q` is [B, S, heads, D], `k` is [B, keys, kv_heads, D] and `v` is [B, keys, kv_heads, Dv], all of
 * float32, float16 or bfloat16. Packed tensors have no B dimension. `sequences` and `options` are
 * optional. */
SpotweldStatus spotweld_attention(const SpotweldTensor* q, const SpotweldTensor* k,
                                  const SpotweldTensor* v,
                                  const SpotweldAttentionSequences* sequences,
                                  const SpotweldAttentionOptions* options,
                                  SpotweldAttentionPrecision precision,
                                  const SpotweldAttentionResult* result,
                                  const SpotweldTensor* scratch, SpotweldStream stream);

/** The sequences of spotweld_paged_attention. */
typedef struct SpotweldPagedSequences {
  SpotweldTensor block_table; /**< [B, pages of a sequence]. */
  SpotweldTensor seq_lens;    /**< [B]. The number of keys, which includes the new tokens. */
  /** Optional: [B + 1], as in SpotweldAttentionSequences. By default, query t is the last token of
   * sequence t. */
  const SpotweldTensor* cu_seqlens_q;
} SpotweldPagedSequences;

/** Sets `bytes` to the scratch that spotweld_paged_attention needs for these arguments. The tensors
 * need no memory yet. */
SpotweldStatus spotweld_paged_attention_scratch_bytes(const SpotweldTensor* q,
                                                      const SpotweldKvCache* cache,
                                                      const SpotweldPagedSequences* sequences,
                                                      const SpotweldAttentionResult* result,
                                                      size_t* bytes);

/** Attends over a paged cache, for any mix of decode tokens, draft tokens and prompt chunks.
 *
 * `q` is [T, heads, D]. The cache has the dtype of q or is E4M3, and already holds the new tokens.
 * `options` is optional, but a decoder must set SPOTWELD_ATTENTION_CAUSAL in it. */
SpotweldStatus spotweld_paged_attention(const SpotweldTensor* q, const SpotweldKvCache* cache,
                                        const SpotweldPagedSequences* sequences,
                                        const SpotweldAttentionOptions* options,
                                        const SpotweldAttentionResult* result,
                                        const SpotweldTensor* scratch, SpotweldStream stream);

/** Joins the attention over two separate sets of keys into the attention over both.
 *
 * The three outputs are [..., Dv] of one dtype, and the three LSEs are natural and float32 [...].
 * `out` and `lse` may be those of either part. A part whose LSE is infinite is empty. */
SpotweldStatus spotweld_merge_attention(const SpotweldTensor* out_a, const SpotweldTensor* lse_a,
                                        const SpotweldTensor* out_b, const SpotweldTensor* lse_b,
                                        const SpotweldTensor* out, const SpotweldTensor* lse,
                                        SpotweldStream stream);

SPOTWELD_END_C_API
/* NOLINTEND(modernize-*) */

#endif
