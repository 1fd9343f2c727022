// The GPU back end of attention, as its entry points call it. attention_cuda.cpp picks the kernels.
#pragma once

#include "attention/attention_params.hpp"
#include "core/scratch.hpp"
#include "gpu/runtime/queue.hpp"
#include "quant/formats/fp8.hpp"
#include "spotweld/attention.hpp"

namespace spotweld::fmha {

/// How the decode kernel splits a sequence's keys, and the scratch for the work tiles whose splits
/// land on several CTAs. Each CTA has a slot for one such tile.
struct SplitKv {
  static constexpr int kTileRows = 16;

  int run_keys = 0;    ///< The keys are cut into runs of this many.
  int period = 1;      ///< Run r belongs to split r % period. Both are powers of two.
  int splits = 1;      ///< The most that a sequence has. With 1 there is no scratch.
  int max_ranges = 0;  ///< The work is cut into ranges, each of which has a CTA for each KV head.
  int rows = 0;        ///< The most that a work tile has.
  float* partial_out = nullptr;       ///< [CTAs, rows, splits, padded v_dim], not normalized.
  RowStats* partial_stats = nullptr;  ///< [CTAs, rows, splits]
};

/// The scratch of 8-bit attention, which holds its quantized operands (fp8/layout.hpp).
struct Fp8Operands {
  Rows q, q_terms;  ///< Indexed like Params::q: the codes of a query, and its QueryTerms.
  unsigned* largest_scales = nullptr;  ///< [sequences, KV heads, 2]: the bits of those of Q and K.
  float* key_means = nullptr;          ///< [sequences, KV heads, padded qk_dim]
  std::byte* kv_tiles = nullptr;  ///< [KV heads, tiles_per_head] pairs of a K tile and a V tile.
  int tiles_per_head = 0;
};

/// The scratch into which sm90/widen_cache.cu converts the keys and values of an E4M3 cache. The
/// tiles of the sequences are numbered end to end, and only those below `capacity` are converted.
struct WidenedCache {
  std::byte* tiles = nullptr;  ///< [KV heads, capacity] pairs of a K tile and a V tile.
  int* origins = nullptr;      ///< [sequences]: the number that the tile of key 0 would have.
  int capacity = 0;
};

/// An output of E4M3 codes with a dynamic scale for each head of 128, which the decode kernels can
/// write themselves. Both tensors are indexed like Params::out, and a row of `scales` is one scale.
struct QuantizedHeads {
  static constexpr int kWidth = 128;

  Rows codes, scales;  ///< Absent for any other output.
  ScaleRule rule;
  bool reciprocal = false;
};

struct Workspace {
  SplitKv split_kv;
  Fp8Operands fp8;
  WidenedCache widened;
  unsigned* work_counter = nullptr;
};

/// Lays out a call's scratch. It needs only the sizes and dtypes in `p`.
Workspace plan_workspace(const Params& p, AttentionPrecision precision, Scratch& scratch);

/// True if the kernels of this call can write QuantizedHeads in place of `p.out`.
bool can_quantize_heads(const Params& p);

void attention_cuda(const Params& p, const Workspace& workspace, const QuantizedHeads& quantized,
                    const gpu::Queue& queue);

}  // namespace spotweld::fmha
