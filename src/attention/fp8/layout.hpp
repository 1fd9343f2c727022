// The operands of 8-bit attention, which fp8/quantize.cu writes to scratch for fp8/prefill.cu.
//
// Q and K are INT8, because a score sums many products and so needs precision more than range. Two
// steps that change no softmax make them fit it better. The mean key is subtracted from every key,
// which moves all the scores of a row alike. Then Q and K are multiplied by the same Hadamard
// matrix with random signs, which spreads an outlier channel over all the channels.
//
// V is E4M3 and transposed, as an 8-bit WGMMA needs it. K and V are stored as tiles of 128 keys
// that are exact images of smem, so one bulk copy loads each.
#pragma once

#include <bit>

#include "attention/attention_kernels.hpp"

namespace spotweld::fmha {

/// q . k = scale * (the product of the codes) * (the scale of the key) + offset.
struct alignas(8) QueryTerms {
  float scale;
  float offset;  ///< The query's product with the mean key.
};

/// What follows the codes of a K tile.
struct TileScales {
  /// Of every 8 keys, the first two share scale 0, the next two scale 1, and so on. All the scores
  /// that one lane of a consumer holds then have the same scale.
  float keys[4];
  float values;
};

template <int kQkDim_, int kVDim_>
struct Fp8Layout {
  static constexpr int kQkDim = kQkDim_, kVDim = kVDim_, kKeys = 128;
  /// A K tile is [keys, kQkDim], and ends with its TileScales. A V tile is [kVDim + 1, keys]. Its
  /// last row is all ones, so that the product with P also gives the sum of P.
  static constexpr int kKCodeBytes = kKeys * kQkDim, kKBytes = kKCodeBytes + 128;
  static constexpr int kVBytes = (kVDim + 1) * kKeys, kPairBytes = kKBytes + kVBytes;

  /// Each sequence starts a new tile. A packed one wastes at most one tile on that.
  SPOTWELD_INLINE static int tiles_per_head(const Params& p) {
    return p.cu_seqlens_k ? p.max_keys / kKeys + p.num_sequences
                          : p.num_sequences * ceil_div(p.max_keys, kKeys);
  }

  /// The K tile that holds a key. Its V tile follows it.
  SPOTWELD_INLINE static std::byte* tile(const Params& p, const Fp8Operands& operands,
                                         const Sequence& s, int kv_head, int key) {
    const int first =
        p.cu_seqlens_k ? s.first_key / kKeys + s.index : s.index * ceil_div(p.max_keys, kKeys);
    const std::int64_t index =
        std::int64_t{kv_head} * operands.tiles_per_head + first + key / kKeys;
    return operands.kv_tiles + index * kPairBytes;
  }
};

/// Calls `run.operator()<Layout>()`. A Hadamard matrix needs a size that is a power of two.
template <class Run>
void with_fp8_layout(const Params& p, Run run) {
  with_head_dims(p, [&]<int kQkDim, int kVDim> {
    run.template operator()<Fp8Layout<std::bit_ceil(unsigned{kQkDim}), kVDim>>();
  });
}

struct Fp8Params : Params {
  Fp8Operands operands;
  unsigned* work_counter = nullptr;

  /// The bits of the largest scale of a head's queries, followed by those of its keys'.
  SPOTWELD_INLINE unsigned* largest_scales(int sequence, int kv_head) const {
    return operands.largest_scales + 2 * (sequence * kv_heads + kv_head);
  }
};

}  // namespace spotweld::fmha
