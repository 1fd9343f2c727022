// A call with many tensors, described on the host and run on any back end.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/views.hpp"
#include "support/support.hpp"

namespace spotweld::testing {

using Integers = std::vector<std::int64_t>;
using Tensors = std::map<std::string, HostTensor>;
using Views = std::map<std::string, TensorView>;

struct Problem {
  Tensors tensors;                    ///< Outputs too, as they are before the call.
  std::vector<std::string> by_token;  ///< Those with a row for each token, less the Tokens' own.
  std::function<void(const Views&)> call = {};
  std::function<std::int64_t(const Views&)> scratch_bytes = [](const Views&) { return 0; };
};

/// A problem's tensors, as HostTensors or DeviceTensors.
template <class Tensor>
class Placed {
 public:
  /// `placement` goes to each Tensor's constructor.
  template <class... Placement>
  explicit Placed(Problem problem, Placement... placement) : problem_(std::move(problem)) {
    for (const auto& [name, host] : problem_.tensors) {
      tensors.emplace(name, Tensor(host, placement...));
    }
  }

  /// Of `count` tokens from `first` on.
  Views views(std::int64_t first, std::int64_t count) const {
    Views all;
    for (const auto& [name, tensor] : tensors) {
      const bool cut =
          name == "positions" || name == "seq_ids" || std::ranges::count(problem_.by_token, name);
      all[name] = cut ? sliced(tensor.view(), 0, first, count) : tensor.view();
    }
    return all;
  }

  /// In calls of `step` tokens, each with just enough scratch. `before()` comes right before each.
  Tensors run(std::int64_t step = 1 << 20, const std::function<void()>& before = {}) const {
    const std::int64_t count = tensors.at(problem_.by_token[0]).view().shape[0];
    for (std::int64_t first = 0; first < count; first += step) {
      Views part = views(first, std::min(step, count - first));
      const Tensor scratch(HostTensor(DType::kUInt8, {problem_.scratch_bytes(part)}));
      part["scratch"] = scratch.view();
      if (before) before();
      problem_.call(part);
    }
    Tensors after;
    for (const auto& [name, tensor] : tensors) {
      after.emplace(name, HostTensor::of(tensor.view().dtype, tensor.view().shape, tensor.bytes()));
    }
    return after;
  }

  std::map<std::string, Tensor> tensors;

 private:
  Problem problem_;
};

inline Tensors on_cpu(const Problem& p) { return Placed<HostTensor>(p).run(); }

inline Views views_of(const Tensors& tensors) {
  Views views;
  for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
  return views;
}

inline void expect_same_bytes(const Tensors& actual, const Tensors& expected) {
  for (const auto& [name, tensor] : expected) {
    EXPECT_TRUE(actual.at(name).bytes() == tensor.bytes()) << name;
  }
}

/// The spacing of a dtype's values, relative to the value, at most.
inline double ulp_of(DType dtype) {
  if (dtype == DType::kFloat32) return 0x1p-23;
  return dtype == DType::kFloat16 ? 0x1p-10 : 0x1p-7;
}

/// Within an ulp of the expected value, and `absolute` more.
inline void expect_near(const HostTensor& actual, const HostTensor& expected, double absolute) {
  const TensorView view = expected.view();
  for (std::int64_t i = 0, count = view.numel(); i < count; ++i) {
    if (actual[i] == expected[i]) continue;
    const double bound = absolute == 0 ? 0 : ulp_of(view.dtype) * std::abs(expected[i]) + absolute;
    ASSERT_TRUE(std::isfinite(expected[i])) << "element " << i << " is " << actual[i];
    ASSERT_NEAR(actual[i], expected[i], bound) << "element " << i << " of " << count;
  }
}

inline HostTensor index_tensor(DType dtype, const Dims& shape, const Integers& values) {
  if (dtype == DType::kInt64) return HostTensor::of(dtype, shape, values);
  return HostTensor::of(dtype, shape, std::vector<std::int32_t>(values.begin(), values.end()));
}

}  // namespace spotweld::testing
