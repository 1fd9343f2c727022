// The activations on the GPU: out = function(x) * up in FP32, rounded once to the activation dtype.
// This file supplies the map, and quant/cuda/elementwise.cuh has the kernel.
#include "activation/activation_functions.hpp"
#include "activation/activation_params.hpp"
#include "quant/cuda/elementwise.cuh"

namespace spotweld {
namespace {

using namespace gpu;

struct Activate {
  static constexpr int kInputs = 2;
  static constexpr bool kStoresPlain = true;

  Activation function;

  template <class T>
  __device__ __forceinline__ Pack<T> operator()(const Pack<T>& x, const Pack<T>& up,
                                                bool gated) const {
    Values<T> y = activate(function, x.widen());
    if (gated) y = y * up.widen();
    return Pack<T>::narrow(y);
  }
};

}  // namespace

void activation_cuda(const ActivationParams& p, const Queue& queue) {
  launch_elementwise<Activate>({p.grid, p.x, p.up, p.out, {p.function}}, queue);
}

}  // namespace spotweld
