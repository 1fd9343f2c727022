// Runs a Problem on the GPU.
#pragma once

#include "support/gpu_support.cuh"
#include "support/problem.hpp"

namespace spotweld::testing {

/// Each tensor starts `offset` elements into its allocation.
inline Tensors on_gpu(const Problem& p, int offset = 0) {
  return Placed<DeviceTensor>(p, offset).run();
}

/// Runs the problem right after a kernel that lets it start at once, and writes its tensors late.
/// If `only` names a tensor, the others are there in time.
inline void expect_late_values_are_used(const Problem& p, std::string_view only = {}) {
  const Tensors expected = on_gpu(p);  // This also loads the kernels.
  // The outputs come late too, which would undo anything that was written early.
  const Placed<DeviceTensor> source(p), late(p);
  LateCopies copies;
  for (const auto& [name, tensor] : late.tensors) {
    if (!only.empty() && name != only) continue;
    check(cudaMemset(tensor.view().data, 0xFF, tensor.size()));
    copies.add({tensor}, {source.tensors.at(name)});
  }
  expect_same_bytes(late.run(p.tensors.at(p.by_token[0]).view().shape[0], [&] { copies.launch(); }),
                    expected);
}

}  // namespace spotweld::testing
