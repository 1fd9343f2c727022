// Calls, exceptions and the C API all cross from the installed library into a C++ program.
#include <spotweld/spotweld.h>

#include <cstdio>
#include <spotweld/spotweld.hpp>

int main() {
  using spotweld::Device, spotweld::DType, spotweld::TensorView;
  float values[] = {3, -3};
  const float ones[] = {1, 1};
  const auto x = TensorView::contiguous(values, DType::kFloat32, Device::cpu(), {2});
  const auto weight = TensorView::contiguous(ones, DType::kFloat32, Device::cpu(), {2});

  spotweld::rmsnorm(x, weight, 0, 0, x);
  std::printf("%g %g\n", values[0], values[1]);
  try {
    spotweld::rmsnorm(x, weight, -1, 0, x);
  } catch (const std::invalid_argument& error) {
    std::puts(error.what());
  }
  try {
    spotweld::backend_name(Device::cuda(999));
  } catch (const spotweld::DeviceError&) {
    std::puts("DeviceError");
  }
  std::puts(spotweld_build_info()->version);
}
