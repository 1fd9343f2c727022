// The harness of the GPU tests. Every buffer has its own allocation of exactly its size, so under
// compute-sanitizer a test also checks the kernels' bounds.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "gpu/runtime/launch.cuh"
#include "support/support.hpp"

namespace spotweld::testing {

using gpu::check;

/// A copy of a host tensor on the GPU, starting `offset` elements into its allocation.
class DeviceTensor {
 public:
  explicit DeviceTensor(const HostTensor& host, int offset = 0)
      : view_(host.view()), size_(host.bytes().size()) {
    char* memory = nullptr;
    check(cudaMalloc(&memory, size_ + offset * size_of(view_.dtype)));
    memory_.reset(memory, cudaFree);
    view_.data = memory + offset * size_of(view_.dtype);
    view_.device = Device::cuda();
    check(cudaMemcpy(view_.data, host.bytes().data(), size_, cudaMemcpyHostToDevice));
  }

  /// Bytes that nothing has written, so that compute-sanitizer's initcheck reports a read of them.
  explicit DeviceTensor(std::int64_t bytes) : size_(bytes) {
    char* memory = nullptr;
    check(cudaMalloc(&memory, size_));
    memory_.reset(memory, cudaFree);
    view_ = TensorView::contiguous(memory, DType::kUInt8, Device::cuda(), {bytes});
  }

  const TensorView& view() const { return view_; }
  std::size_t size() const { return size_; }

  Bytes bytes() const {
    Bytes host(size_);
    check(cudaMemcpy(host.data(), view_.data, size_, cudaMemcpyDeviceToHost));
    return host;
  }

 private:
  TensorView view_;
  std::size_t size_;
  std::shared_ptr<char> memory_;
};

/// Waits for the default stream, and gives the message of the fault that a kernel has reported.
inline std::string take_fault() {
  return error_of([] { spotweld::check(Device::cuda()); });
}

/// A TEST_P of this, in any file, runs on both paths.
class Gpu : public ::testing::TestWithParam<gpu::Path> {
 protected:
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "no GPU";
    gpu::limit_path(GetParam());
    if (gpu::Queue(Device::cuda(), nullptr).path() != GetParam()) GTEST_SKIP() << "not this GPU's";
  }
  void TearDown() override {
    gpu::limit_path(before_);
    if (!IsSkipped()) {
      EXPECT_EQ(take_fault(), "no error");
    }
  }

 private:
  gpu::Path before_ = gpu::path_limit();
};

/// A kernel that lets the next one start at once, and only much later writes what that one reads.
struct LateCopies {
  void add(const std::vector<DeviceTensor>& to, const std::vector<DeviceTensor>& from);
  /// On the default stream.
  void launch() const;

  int count = 0;
  struct {
    std::uint8_t* to;
    const std::uint8_t* from;
    std::size_t bytes;
  } copy[24] = {};
};

}  // namespace spotweld::testing
