// The GPU back end of attention, as its entry points call it. attention_cuda.cpp picks the kernels.
#pragma once

#include "attention/attention_params.hpp"
#include "core/scratch.hpp"
#include "gpu/runtime/queue.hpp"
#include "spotweld/attention.hpp"

namespace spotweld::fmha {

/// The scratch of the decode kernel, which splits each sequence's keys among CTAs.
struct SplitKv {
  int splits = 1;       ///< The most that a sequence has. With 1 there is no scratch.
  int max_queries = 0;  ///< The most that one sequence brings to this kernel.
  /// The scratch holds the partial results of this many sequences. A call with more runs in passes.
  int sequences_per_pass = 0;
  float* partial_out = nullptr;       ///< [queries, heads, splits, v_dim], not normalized.
  RowStats* partial_stats = nullptr;  ///< [queries, heads, splits]
};

/// The scratch of 8-bit attention, which holds its quantized operands (fp8/layout.hpp).
struct Fp8Operands {
  Rows q, q_scales;  ///< Indexed like Params::q.
  float* key_means = nullptr;
  std::byte* kv_tiles = nullptr;
  int tiles_per_head = 0;
};

struct Workspace {
  SplitKv split_kv;
  Fp8Operands fp8;
  unsigned* work_counter = nullptr;
};

/// Lays out a call's scratch. It needs only the sizes and dtypes in `p`.
Workspace plan_workspace(const Params& p, AttentionPrecision precision, Scratch& scratch);

void attention_cuda(const Params& p, const Workspace& workspace, const gpu::Queue& queue);

}  // namespace spotweld::fmha
