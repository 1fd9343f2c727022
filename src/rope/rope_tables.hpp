// The parameters and the arithmetic of precompute_rope_embeddings, shared by the CPU and the GPU.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/rows.hpp"
#include "gpu/runtime/queue.hpp"
#include "rope/frequencies.hpp"

namespace spotweld {

struct TableParams {
  Frequencies frequencies;
  std::int64_t positions;
  std::int64_t pairs;
  Rows cos, sin;

  /// Computes one entry of each table in FP64, and rounds it once to FP32.
  SPOTWELD_INLINE void write(std::int64_t position, std::int64_t pair) const {
    const double angle =
        static_cast<double>(position) * frequencies(pair, 1 / static_cast<double>(pairs));
    const auto put = [&](const Rows& table, double value) {
      const Row row = table[RowIndex{position, 0, 0}];
      row.as<float>()[pair * row.step] = static_cast<float>(frequencies.amplitude * value);
    };
    put(cos, std::cos(angle));
    put(sin, std::sin(angle));
  }
};

void rope_tables_cuda(const TableParams& p, const gpu::Queue& queue);

}  // namespace spotweld
