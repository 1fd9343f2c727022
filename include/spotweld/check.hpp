#pragma once

#include "spotweld/api.hpp"
#include "spotweld/tensor.hpp"

namespace spotweld {

/// Waits for the stream, and throws std::invalid_argument if a kernel has met a bad value inside a
/// tensor: an index out of range, or a row with no token to draw. On the CPU the operator itself
/// throws, so this does nothing.
///
/// The error names the operator, and is the first one on any GPU since the last was thrown. Any
/// later call with tensors on a GPU throws it too, in place of running.
SPOTWELD_API void check(Device device, Stream stream = nullptr);

}  // namespace spotweld
