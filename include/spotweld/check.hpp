// Deferred errors from GPU kernels.
//
// Some bad input is a value inside a tensor: a slot, position, page, offset or expert id out of
// range, or a row of logits with no token to draw. On the CPU the operator throws
// std::invalid_argument. On a GPU the call returns before its kernel sees the value, so the same
// exception is thrown by whichever comes first: check(), or any later operator call on a GPU, from
// any thread. That later call throws instead of running.
//
// The message names the operator that met the value. Only the first such error on any GPU is kept
// until it is thrown, and one that is never thrown is printed when the process exits.
//
// The kernel stays inside its buffers and runs to its end, so the GPU remains usable. A row with a
// bad index is NaN and is not written to a cache, and a sampler gives a bad row id 0. After bad
// offsets, no row of a grouped matmul can be trusted.
#pragma once

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// Waits for the stream, and throws the deferred error if there is one. Call it where no operator
/// follows, such as after replaying a CUDA graph. For the CPU it does nothing.
SPOTWELD_API void check(Device device, Stream stream = nullptr);

}  // namespace spotweld
