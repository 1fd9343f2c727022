// Adds a residual to two rows and normalizes them, on the CPU. On a GPU only the pointers, the
// Device and a trailing stream argument differ.
#include <cstdio>
#include <spotweld/spotweld.hpp>
#include <vector>

int main() {
  std::vector<float> x = {1, 2, 3, 4, 8, 6, 4, 2};
  std::vector<float> residual(x.size(), 10);
  std::vector<float> y(x.size());
  const auto view = [](std::vector<float>& values) {
    return spotweld::TensorView::contiguous(values.data(), spotweld::DType::kFloat32,
                                            spotweld::Device::cpu(), {2, 4});
  };

  spotweld::modulated_layernorm({.x = view(x), .residual = view(residual)}, /*modulation=*/{},
                                /*eps=*/1e-6F, /*residual_out=*/view(residual), /*out=*/view(y));

  std::printf("%.3f %.3f %.3f %.3f\n", y[0], y[1], y[2], y[3]);  // -1.342 -0.447 0.447 1.342
}
