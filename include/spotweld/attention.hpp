// Scaled dot-product attention, over plain tensors or a paged cache.
//
// For each query and head, out = softmax(scale * q . k) . v over the keys that the query can see.
// The number of query heads is any multiple G of the number of KV heads, and query head h reads KV
// head h / G. Keys and values may differ in width, and each is at most 512 wide.
//
// Scores, row sums and the output are accumulated in FP32. On a GPU's tensor cores the softmax's
// weights are rounded to 16 bits before they multiply the values. Scores may be as large as 2e38.
// A CPU with AMX rounds the weights too, for a sequence of more than 16 queries over bfloat16 keys,
// and treats subnormal numbers as zero. Once a process may use AMX, Linux needs its signal stacks
// to be as large as sysconf(_SC_MINSIGSTKSZ).
//
// A query that sees no key gives zeros. Keys and values that no query of their sequence can see are
// never used, so they may hold anything. A NaN among the others may reach every query of that
// sequence and KV head.
//
// A sequence's bits do not depend on the other sequences of the call. If it has at most
// kMaxDecodeQueries queries, a query's bits also equal those of a call with that query alone, so
// verifying draft tokens together equals decoding them one by one.
//
// The fast GPU kernels need float16 or bfloat16, heads that are at most 256 wide, and heads whose
// bytes are contiguous, 16-byte aligned and a multiple of 16 long.
#pragma once

#include <cstdint>
#include <optional>

#include "spotweld/api.hpp"
#include "spotweld/kv_cache.hpp"
#include "spotweld/quant.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

inline constexpr int kMaxDecodeQueries = 16;

/// Which keys a query sees, and how they are scored.
///
/// Queries are aligned with the last keys of their sequence. So query i of a sequence with Q
/// queries and K keys is at position p = i + K - Q.
struct AttentionOptions {
  /// Hides the keys after position p.
  bool causal = false;
  /// Multiplies q . k, and must be positive. The default is 1 / sqrt(width of q).
  std::optional<float> scale = {};
  /// A sliding window, which keeps the keys from p - window_left to p + window_right, inclusive. -1
  /// is no limit.
  std::int64_t window_left = -1;
  std::int64_t window_right = -1;
  /// A positive c, which replaces each scaled score s with c * tanh(s / c).
  std::optional<float> softcap = {};
  /// [heads], as float32, float16 or bfloat16. A sink is one more logit for its head, which is not
  /// scaled and has no value. It joins the softmax's denominator, and so the LSE.
  std::optional<TensorView> sinks = {};
};

/// Where the results go. The log-sum-exp (LSE) of a query's scores is natural, and is -inf if the
/// query sees no key and has no sink.
struct AttentionResult {
  /// A plain output has the dtype and the shape of q, but the width of v. A quantized one has the
  /// heads joined into rows of heads * width, as the next matmul reads them. It does not use its
  /// own `scratch`.
  Output out;
  /// float32, in the shape of q without its last dimension.
  std::optional<TensorView> lse = {};
};

/// Where the sequences of attention() begin and end. Each tensor is int32 or int64, and stays on
/// the device. A value out of range is an error, which is deferred on a GPU (see check.hpp).
struct AttentionSequences {
  /// [B + 1] each, for packed tensors. Sequence b has the tokens from element b up to element b
  /// + 1. The offsets start at 0 and never decrease. Queries after the last offset give zeros.
  std::optional<TensorView> cu_seqlens_q = {};
  std::optional<TensorView> cu_seqlens_k = {};
  /// [B]. Sequence b ends after this many of its keys, as in a cache that is not full yet.
  std::optional<TensorView> key_lengths = {};
  /// [B]. Sequence b begins at this key, as in a batch that is padded on the left.
  std::optional<TensorView> key_starts = {};
};

enum class AttentionPrecision : std::uint8_t {
  kFull,
  /// Lets the call use 8-bit tensor cores, at an error of a few percent. It subtracts the mean key,
  /// rotates and quantizes q and k to INT8, and quantizes v and the weights to E4M3. Only Hopper's
  /// fast kernel does this, and only for sequences of more than kMaxDecodeQueries queries.
  kFp8,
};

/// Attention over a batch of sequences.
///
/// `q` is [B, S, heads, D], `k` is [B, keys, kv_heads, D] and `v` is [B, keys, kv_heads, Dv], all
/// of float32, float16 or bfloat16. With `cu_seqlens_q` and `cu_seqlens_k` the sequences are packed
/// end to end, and the three have no B dimension.
///
/// `scratch` is contiguous, 16-byte aligned uint8, of at least attention_scratch_bytes().
SPOTWELD_API void attention(const TensorView& q, const TensorView& k, const TensorView& v,
                            const AttentionSequences& sequences, const AttentionOptions& options,
                            AttentionPrecision precision, const AttentionResult& result,
                            const TensorView& scratch, Stream stream = nullptr);

/// The scratch that attention() needs for these arguments. Their data pointers are not used.
SPOTWELD_API std::int64_t attention_scratch_bytes(const TensorView& q, const TensorView& k,
                                                  const TensorView& v,
                                                  const AttentionSequences& sequences,
                                                  AttentionPrecision precision,
                                                  const AttentionResult& result);

/// The sequences of paged_attention(). Each tensor is int32 or int64, and stays on the device, so
/// one CUDA graph serves every length. A value out of range is an error, which is deferred on a GPU
/// (see check.hpp).
struct PagedSequences {
  /// [B, pages of a sequence]. Only the ids of pages with a visible key are read.
  TensorView block_table;
  /// [B]. The number of keys in each sequence, which includes its new tokens.
  TensorView seq_lens;
  /// [B + 1], as in AttentionSequences. Without it, query t is the last token of sequence t.
  std::optional<TensorView> cu_seqlens_q = {};
};

/// Attention over a paged cache, for any mix of decode tokens, draft tokens and prompt chunks.
///
/// `q` is [T, heads, D]. The cache has the dtype of q or is E4M3, and already holds the new tokens.
/// A decoder sets `options.causal`. `scratch` is as for attention().
SPOTWELD_API void paged_attention(const TensorView& q, const KvCache& cache,
                                  const PagedSequences& sequences, const AttentionOptions& options,
                                  const AttentionResult& result, const TensorView& scratch,
                                  Stream stream = nullptr);

/// The scratch that paged_attention() needs for these arguments. Their data pointers are not used.
SPOTWELD_API std::int64_t paged_attention_scratch_bytes(const TensorView& q, const KvCache& cache,
                                                        const PagedSequences& sequences,
                                                        const AttentionResult& result);

/// The attention of some queries over a part of their keys.
struct PartialAttention {
  TensorView out;  ///< [..., Dv], as float32, float16 or bfloat16.
  TensorView lse;  ///< The natural LSE, as float32 in the shape of `out` without Dv.
};

/// Joins the attention over two separate sets of keys into the attention over both. The three have
/// the same shapes and dtypes, and `merged` may be either of the others. Count a sink in one part
/// only.
///
/// A part whose LSE is infinite is empty, and its output is ignored even if it is NaN. That
/// includes +inf, which is FlashAttention-2's mark for a query without keys. Two empty parts give
/// zeros and an LSE of -inf.
SPOTWELD_API void merge_attention(const PartialAttention& a, const PartialAttention& b,
                                  const PartialAttention& merged, Stream stream = nullptr);

}  // namespace spotweld
