// The GPU kernels of attention, and the sizes that they are compiled for.
#pragma once

#include <algorithm>

#include "attention/attention_cuda.hpp"

namespace spotweld::fmha {

/// Calls `run.operator()<kQkDim, kVDim>()` with the smallest head dims that the tensor-core kernels
/// are compiled for and that hold the call's. The kernels pad a narrower head with zeros.
template <class Run>
void with_head_dims(const Params& p, Run run) {
  const int widest = std::max(p.qk_dim, p.v_dim);
  if (widest <= 64) return run.template operator()<64, 64>();
  if (widest <= 128) return run.template operator()<128, 128>();
  if (p.qk_dim <= 192 && p.v_dim <= 128) return run.template operator()<192, 128>();
  run.template operator()<256, 256>();
}

/// The keys in a run of the decode kernel, for keys of this padded size. A run has up to 32 KB of
/// them.
constexpr int decode_run_keys(int key_bytes) {
  return key_bytes <= 128 ? 256 : key_bytes <= 256 ? 128 : 64;
}

/// The keys in a tile of Hopper's prefill kernel. A wider head leaves fewer registers for S and P.
constexpr int sm90_tile_keys(int qk_dim) {
  return qk_dim == 64 ? 192 : qk_dim == 128 ? 128 : qk_dim == 192 ? 96 : 80;
}

/// These take the sequences for which is_prefill() is true.
void prefill_sm80(const Params& p, const gpu::Queue& queue);
/// For an E4M3 cache, widen_cache() must come first.
void prefill_sm90(const Params& p, const WidenedCache& widened, unsigned* work_counter,
                  const gpu::Queue& queue);
void widen_cache(const Params& p, const WidenedCache& widened, const gpu::Queue& queue);
/// quantize_operands() must come first.
void prefill_fp8(const Params& p, const Fp8Operands& operands, unsigned* work_counter,
                 const gpu::Queue& queue);
void quantize_operands(const Params& p, const Fp8Operands& operands, const gpu::Queue& queue);

/// Takes the other sequences.
void decode_sm80(const Params& p, const SplitKv& split_kv, const QuantizedHeads& quantized,
                 const gpu::Queue& queue);

/// The fallback, which takes every sequence of any call.
void attention_simt(const Params& p, const gpu::Queue& queue);

}  // namespace spotweld::fmha
