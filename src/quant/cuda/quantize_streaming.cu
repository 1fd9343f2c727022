// quantize for static scales, and for dynamic scales that each lie within a row. It is the
// element-wise kernel with the identity as its map, so the store does all the work.
#include "quant/cuda/elementwise.cuh"
#include "quant/quant_params.hpp"

namespace spotweld {
namespace {

using namespace gpu;

struct Identity {
  static constexpr int kInputs = 1;
  static constexpr bool kStoresPlain = false;

  template <class T>
  __device__ Pack<T> operator()(const Pack<T>& x, const Pack<T>&, bool) const {
    return x;
  }
};

}  // namespace

void quantize_cuda(const QuantParams& p, const Queue& queue) {
  launch_elementwise<Identity>({p.grid, p.plain, {}, p.encoded, {}}, queue);
}

}  // namespace spotweld
