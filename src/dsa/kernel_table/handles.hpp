// The functions behind the handles of DsaLayerKernels, which the C API exports too. Each wraps its
// raw pointers in TensorViews and calls the operator's entry point. spotweld/dsa_kernels.hpp
// documents the arguments.
#pragma once

#include <cstdint>

#include "spotweld/dsa_kernels.hpp"

namespace spotweld::dsa::entry {

using Size = DsaLayerKernels::Size;

void gemm(Device device, const void* a, const void* b, void* c, Size m, Size n, Size k,
          Stream stream);
void gemm_f32(Device device, const void* a, const void* b, float* c, Size m, Size n, Size k,
              Stream stream);
void gemv(Device device, const void* a, const void* b, void* c, Size n, Size k, Stream stream);
void gemv_f32(Device device, const void* a, const void* b, float* c, Size n, Size k, Stream stream);
void gemv_batchm(Device device, const void* a, const void* b, void* c, Size m, Size n, Size k,
                 Size out_stride, Stream stream);
void rms_norm(Device device, const void* x, const void* weight, void* out, Size rows, Size width,
              float eps, Stream stream);
void latent_write(Device device, const void* kv, const void* weight, void* cache,
                  const std::int64_t* slots, Size tokens, Size cache_slots, Size width, float eps,
                  float inv_scale, Stream stream);

}  // namespace spotweld::dsa::entry
