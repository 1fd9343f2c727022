// The bounds and the dependent launch of write_kv_cache, its fused form, and merge_attention.
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "support/gpu_support.cuh"

namespace spotweld::testing {
namespace {

/// Three tokens, of which the second is padding. The others go to the last slot of the cache and,
/// with the seed 0, to the first.
struct KvWriteProblem {
  enum Input { kQ, kK, kV, kWeight, kAngles, kSlots, kScales, kOtherK, kLseA, kLseB };
  enum Result { kKCache, kVCache, kQOut, kKOut, kLse };

  KvWriteProblem(DType dtype, bool fp8, std::int64_t width, std::int64_t v_width, int offset,
                 unsigned seed = 0) {
    const Dims q{3, 4, width}, k{3, 2, width};
    auto random = [next = seed](DType type, const Dims& shape) mutable {
      return HostTensor::random(type, shape, ++next);
    };
    const float scale = 0.01F + static_cast<float>(seed) / 1000;
    for (const HostTensor& host :
         {random(dtype, q), random(dtype, k), random(dtype, {3, 2, v_width}),
          random(dtype, {width}), random(kF32, {3, width / 2}),
          HostTensor::of<std::int64_t>(DType::kInt64, {3}, {9, -1, seed % 7}),
          HostTensor::of<float>(kF32, {2}, {scale, 3 * scale}), random(dtype, k),
          random(kF32, {3, 2}), random(kF32, {3, 2})}) {
      inputs.emplace_back(host, offset);
    }
    const DType cached = fp8 ? DType::kFloat8E4M3 : dtype;
    for (const HostTensor& host :
         {HostTensor(cached, {2, 5, 2, width}), HostTensor(cached, {2, 5, 2, v_width}),
          HostTensor(dtype, q), HostTensor(dtype, k), HostTensor(kF32, {3, 2})}) {
      results.emplace_back(host, offset);
    }
  }

  TensorView operator[](Input input) const { return inputs[input].view(); }
  TensorView operator[](Result result) const { return results[result].view(); }

  KvCache cache() const {
    KvCache cache{(*this)[kKCache], (*this)[kVCache]};
    if (cache.k.dtype == DType::kFloat8E4M3) cache.k_scale = cache.v_scale = (*this)[kScales];
    return cache;
  }

  std::vector<Bytes> bytes() const {
    std::vector<Bytes> all;
    for (const DeviceTensor& result : results) all.push_back(result.bytes());
    return all;
  }

  std::vector<DeviceTensor> inputs, results;
};

void rotate_and_cache(const KvWriteProblem& p, const std::optional<QkNorm>& norm) {
  qk_norm_rope_and_cache({p[p.kQ], p[p.kK]}, p[p.kV], norm, {p[p.kAngles], p[p.kAngles]},
                         {p[p.kQOut], p[p.kKOut]}, p.cache(), p[p.kSlots]);
}

const std::function<void(const KvWriteProblem&)> kKvWriteOperators[] = {
    [](const KvWriteProblem& p) { write_kv_cache(p[p.kK], p[p.kV], p.cache(), p[p.kSlots]); },
    [](const KvWriteProblem& p) { rotate_and_cache(p, std::nullopt); },
    [](const KvWriteProblem& p) {
      rotate_and_cache(p, QkNorm{p[p.kWeight], p[p.kWeight]});
    },
    [](const KvWriteProblem& p) {
      merge_attention({p[p.kK], p[p.kLseA]}, {p[p.kOtherK], p[p.kLseB]}, {p[p.kKOut], p[p.kLse]});
    }};

// A misaligned fused call runs as two kernels, so this also compares the fusion with its parts.
TEST_P(Gpu, CacheWritesAndMergesStayInsideTheirBuffersAtAnyAlignment) {
  const std::int64_t widths[][2] = {{2, 1}, {7, 7}, {96, 96}, {128, 128}, {192, 128}, {2048, 2048}};
  for (const DType dtype : {kBf16, kF32}) {
    for (const bool fp8 : {false, true}) {
      for (const auto& [width, v_width] : widths) {
        SCOPED_TRACE(::testing::Message() << name_of(dtype) << " " << fp8 << " " << width);
        const KvWriteProblem aligned(dtype, fp8, width, v_width, 0);
        const KvWriteProblem shifted(dtype, fp8, width, v_width, 3);
        for (const auto& run : kKvWriteOperators) {
          const std::vector<Bytes> before = aligned.bytes();
          run(aligned);
          run(shifted);
          EXPECT_NE(aligned.bytes(), before);
          EXPECT_EQ(shifted.bytes(), aligned.bytes()) << "operator " << &run - kKvWriteOperators;
        }
      }
    }
  }
}

TEST_P(Gpu, ASlotPastTheCacheIsReportedAndNotWritten) {
  for (const int offset : {0, 1}) {
    KvWriteProblem p(kBf16, false, 128, 128, offset);
    p.inputs[p.kSlots] =
        DeviceTensor(HostTensor::of<std::int32_t>(DType::kInt32, {3}, {-1, -1, 10}));
    const Bytes blank = p.results[p.kKCache].bytes();
    for (const int index : {0, 1, 2}) {
      kKvWriteOperators[index](p);
      EXPECT_NE(take_fault().find("slots must be below 10, got 10"), std::string::npos);
      EXPECT_EQ(p.results[p.kKCache].bytes(), blank);
      EXPECT_EQ(p.results[p.kVCache].bytes(), blank);
    }
  }
}

TEST_P(Gpu, CacheWritesAndMergesReadNothingBeforeThePredecessorHasFinished) {
  for (const int offset : {0, 1}) {
    for (const auto& run : kKvWriteOperators) {
      const KvWriteProblem source(kBf16, true, 128, 128, offset, 100);
      const KvWriteProblem late(kBf16, true, 128, 128, offset, 200);
      run(source);  // The first launch of a kernel loads it, which would hide a race.
      const std::vector<Bytes> expected = source.bytes();

      LateCopies copies;
      copies.add(late.inputs, source.inputs);
      copies.launch();
      run(late);
      EXPECT_EQ(late.bytes(), expected);
    }
  }
}

}  // namespace
}  // namespace spotweld::testing
