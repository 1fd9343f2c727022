// What only CUDA code can test of the row operators: their bounds, and dependent launch.
#include <cuda_runtime.h>

#include <cmath>
#include <functional>
#include <vector>

#include "support/gpu_support.cuh"

namespace spotweld::testing {
namespace {

/// Every input of the operators, and outputs in each encoding. The shape is [2, rows, width].
struct RowProblem {
  RowProblem(DType dtype, const Dims& shape, int offset, unsigned seed = 0)
      : r(HostTensor(dtype, shape), offset), y(HostTensor(dtype, shape), offset) {
    for (int i = 0; i < 5; ++i)
      inputs.emplace_back(HostTensor::random(dtype, shape, ++seed), offset);
    for (int i = 0; i < 5; ++i) {
      inputs.emplace_back(HostTensor::random(i % 2 ? dtype : DType::kFloat32, {shape[-1]}, ++seed),
                          offset);
    }
    for (int i = 0; i < 2; ++i) {
      HostTensor scalar(DType::kFloat32, {1});
      scalar.set(0, static_cast<float>(++seed));
      inputs.emplace_back(scalar);
    }
    inputs.emplace_back(HostTensor::random(dtype, {2, shape[1], 2 * shape[2]}, ++seed), offset);
    inputs.emplace_back(HostTensor::random(DType::kFloat32, {3, shape[2] / 2}, ++seed), offset);
    inputs.emplace_back(HostTensor::of<std::int64_t>(DType::kInt64, {2}, {2, seed / 100}));
    std::vector<std::uint8_t> keep(shape[2]);
    for (std::uint8_t& flag : keep) flag = ++seed % 3;
    inputs.emplace_back(HostTensor::of(DType::kBool, {shape[2]}, keep), offset);
    for (const Scheme& scheme : {kMxfp8, kNvfp4, kFp8Group}) {
      const HostQuantized host(shape, scheme);
      parts.emplace_back(host.data, offset);
      parts.emplace_back(host.scale, offset);
    }
  }

  TensorView in(int index) const { return inputs[index].view(); }
  QuantizedView mxfp8() const { return {parts[0].view(), parts[1].view(), kMxfp8}; }
  QuantizedView nvfp4() const { return {parts[2].view(), parts[3].view(), kNvfp4, in(11)}; }
  QuantizedView fp8() const { return {parts[4].view(), parts[5].view(), kFp8Group}; }
  /// The same codes, under the first scale.
  QuantizedView fp8_tensor() const {
    return {parts[4].view(),
            TensorView::contiguous(parts[5].view().data, DType::kFloat32, Device::cuda(), {1}),
            kFp8Tensor};
  }

  void norm(const Output& out) const {
    modulated_layernorm({in(0), in(1), in(2), in(5), in(10)},
                        {in(6), in(7), in(3), in(8), in(4), in(9)}, 1e-6F, r.view(), out);
  }

  Rotation rotation(bool interleaved) const { return {in(13), in(13), in(14), interleaved}; }

  std::vector<Bytes> outputs() const {
    std::vector<Bytes> all{r.bytes(), y.bytes()};
    for (const DeviceTensor& part : parts) all.push_back(part.bytes());
    return all;
  }

  std::vector<DeviceTensor> inputs;
  std::vector<DeviceTensor> parts;
  DeviceTensor r;
  DeviceTensor y;
};

using Operator = std::function<void(const RowProblem&)>;

const Operator kCoreOperators[] = {
    [](const RowProblem& p) { rmsnorm(p.in(0), p.in(6), 1e-6F, 1, p.y.view()); },
    [](const RowProblem& p) { layernorm(p.in(0), p.in(5), p.in(6), 1e-6F, p.y.view()); },
    [](const RowProblem& p) {
      add_rmsnorm(p.in(0), p.in(1), p.in(5), 1e-6F, 0, p.r.view(), QuantizedOutput{p.nvfp4()});
    },
    [](const RowProblem& p) {  // These rows have a mean that needs the second pass.
      softmax(p.in(0), 1, {}, p.y.view());
      add_layernorm(p.y.view(), p.y.view(), p.in(6), {}, 1e-6F, p.r.view(), p.y.view());
    },
    [](const RowProblem& p) { softmax(p.in(0), -1, {}, p.y.view()); },
    [](const RowProblem& p) { softmax(p.in(0), -1, p.in(15), p.y.view()); },
    [](const RowProblem& p) { softmax(p.in(0), -1, p.in(5), p.y.view()); },
    [](const RowProblem& p) { softmax(p.in(0), 0, p.in(15), p.y.view()); },
    [](const RowProblem& p) { gelu(p.in(0), GeluForm::kExact, p.y.view()); },
    [](const RowProblem& p) { swiglu(p.in(12), -1, p.y.view()); },
    [](const RowProblem& p) { geglu(p.in(12), -1, GeluForm::kTanh, QuantizedOutput{p.nvfp4()}); },
    [](const RowProblem& p) {
      apply_rotary_pos_emb({p.in(0), p.in(1)}, p.rotation(false), {p.y.view(), p.r.view()});
    },
    [](const RowProblem& p) {
      qk_norm_rope({p.in(0), p.in(1)}, {p.in(5), p.in(6)}, p.rotation(true),
                   {p.y.view(), p.r.view()});
    }};

TEST_P(Gpu, CoreOperatorsStayInsideTheirBuffersAtAnyAlignment) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (const int width : {1, 7, 24, 128, 768, 1001, 4096, 40000, 50257}) {
      SCOPED_TRACE(std::string(name_of(dtype)) + " " + std::to_string(width));
      const RowProblem aligned(dtype, {2, 3, width}, 0);
      const RowProblem shifted(dtype, {2, 3, width}, 3);
      for (const Operator& run : kCoreOperators) {
        run(aligned);
        run(shifted);
        EXPECT_EQ(shifted.outputs(), aligned.outputs()) << "operator " << &run - kCoreOperators;
      }
    }
  }
}

TEST_P(Gpu, LargeBatchesStayInsideTheirBuffers) {
  const auto random = [](DType dtype, const Dims& shape) {
    return DeviceTensor(HostTensor::random(dtype, shape, 1));
  };
  // Each call is repeated in place, which must give the same bits.
  const auto check_twice = [&](const Dims& shape, auto run) {
    const DeviceTensor x = random(DType::kBFloat16, shape);
    const DeviceTensor y(HostTensor(DType::kBFloat16, shape));
    run(x.view(), y.view());
    run(x.view(), x.view());
    EXPECT_EQ(x.bytes(), y.bytes());
  };
  check_twice({45, 50257}, [](const TensorView& x, const TensorView& y) { softmax(x, -1, {}, y); });
  for (const Dims& shape : {Dims{1500, 64}, Dims{5000, 24}, Dims{17000, 24}, Dims{600, 77}}) {
    check_twice(shape, [](const TensorView& x, const TensorView& y) { softmax(x, 0, {}, y); });
  }
  const DeviceTensor additive = random(DType::kBFloat16, {64});
  const DeviceTensor flags(HostTensor::of(DType::kBool, {64}, std::vector<std::uint8_t>(64, 1)));
  for (const TensorView& mask : {flags.view(), additive.view()}) {
    check_twice({1500, 64},
                [&](const TensorView& x, const TensorView& y) { softmax(x, 0, mask, y); });
  }
  const DeviceTensor wide_weight = random(DType::kBFloat16, {20001});
  check_twice({5, 20001}, [&](const TensorView& x, const TensorView& y) {
    layernorm(x, wide_weight.view(), wide_weight.view(), 1e-6F, y);
  });
  // These misaligned rows share their CTAs, leave the last one partly empty, and are prefetched.
  const DeviceTensor odd_weight = random(DType::kBFloat16, {1001});
  check_twice({2301, 1001}, [&](const TensorView& x, const TensorView& y) {
    rmsnorm(x, odd_weight.view(), 1e-6F, 0, y);
  });

  const DeviceTensor cos(HostTensor(DType::kFloat32, {1800, 64}));
  const DeviceTensor sin(HostTensor(DType::kFloat32, {1800, 64}));
  precompute_rope_embeddings(1e4, LinearScaling{}, cos.view(), sin.view());
  for (const int normed_width : {128, 40 * 128}) {
    const DeviceTensor weight = random(DType::kBFloat16, {normed_width});
    const DeviceTensor k = random(DType::kBFloat16, {1800, 1, 128});
    const DeviceTensor k_weight = random(DType::kFloat32, {128});
    check_twice({1800, 40, 128}, [&](const TensorView& q, const TensorView& out) {
      qk_norm_rope({q, k.view()}, {weight.view(), k_weight.view()}, {cos.view(), sin.view()},
                   {out, k.view()});
    });
  }
}

TEST_P(Gpu, DitKernelsStayInsideTheirBuffersAtAnyAlignment) {
  const auto run_all = [](const RowProblem& p) {
    p.norm(p.y.view());
    p.norm(QuantizedOutput{p.mxfp8()});
    p.norm(QuantizedOutput{p.nvfp4()});
    std::vector<Bytes> results = p.outputs();
    quantize(p.y.view(), {p.mxfp8()});
    quantize(p.y.view(), {p.nvfp4(), p.nvfp4().scale});
    EXPECT_EQ(p.outputs(), results);
    dequantize(p.mxfp8(), p.r.view());
    dequantize(p.nvfp4(), p.y.view());
    results.insert(results.end(), {p.r.bytes(), p.y.bytes()});
    gated_residual({p.in(0), p.in(1), p.in(2), p.in(5), p.in(10)}, p.r.view());
    EXPECT_EQ(p.r.bytes(), results[0]);
    return results;
  };
  for (const DType dtype : kActivationDTypes) {
    for (const int width : {1, 7, 24, 136, 264, 1368, 3072, 4097, 12288, 20001}) {
      SCOPED_TRACE(std::string(name_of(dtype)) + " " + std::to_string(width));
      const std::vector<Bytes> aligned = run_all(RowProblem(dtype, {2, 3, width}, 0));
      for (const int offset : {1, 6}) {
        EXPECT_EQ(run_all(RowProblem(dtype, {2, 3, width}, offset)), aligned);
      }
    }
  }
}

TEST_P(Gpu, Fp32ModulationStaysInsideItsBuffersAtAnyAlignment) {
  for (const int width : {7, 24, 1001, 3072, 8200, 20001}) {
    SCOPED_TRACE(width);
    const auto run = [&](int offset) {
      const RowProblem p(DType::kBFloat16, {2, 3, width}, offset);
      const DeviceTensor per_token(HostTensor::random(DType::kFloat32, {2, 3, width}, 1), offset);
      const DeviceTensor per_batch(HostTensor::random(DType::kFloat32, {2, 1, width}, 2), offset);
      for (const Output& out : {Output{p.y.view()}, Output{QuantizedOutput{p.mxfp8()}},
                                Output{QuantizedOutput{p.fp8()}}}) {
        modulated_layernorm({p.in(0), p.in(1), per_token.view()},
                            {.scale = per_batch.view(), .shift = p.in(2)}, 1e-6F, p.r.view(), out);
      }
      std::vector<Bytes> results = p.outputs();
      // With one term, the widest rows still fit in shared memory.
      modulated_layernorm({p.in(0)}, {.scale = per_token.view()}, 1e-6F, {}, p.y.view());
      results.push_back(p.y.bytes());
      return results;
    };
    EXPECT_EQ(run(3), run(0));
  }
}

TEST_P(Gpu, NormsOfManyRowsStayInsideTheirBuffers) {
  // Misaligned, these are enough rows for the persistent kernel.
  const Dims shape{1601, 4104};
  const HostTensor rows = HostTensor::random(DType::kBFloat16, shape, 1);
  const HostTensor vector = HostTensor::random(DType::kBFloat16, {shape[1]}, 2);
  const HostQuantized host(shape, kFp8Group);
  const auto run = [&](int offset) {
    const DeviceTensor x(rows, offset), y(rows, offset), shared(vector, offset);
    const DeviceTensor codes(host.data, offset), scales(host.scale, offset);
    const TensorView v = shared.view();
    rmsnorm(x.view(), v, 1e-6F, 0, QuantizedOutput{{codes.view(), scales.view(), kFp8Group}});
    modulated_layernorm({x.view(), y.view(), v}, {.scale = v, .shift = v, .shift_bias = v}, 1e-6F,
                        x.view(), y.view());
    return std::vector{codes.bytes(), scales.bytes(), x.bytes(), y.bytes()};
  };
  EXPECT_TRUE(run(3) == run(0));
}

TEST_P(Gpu, NormsOfManyRowsReadNothingBeforeThePredecessorHasFinished) {
  const Dims shape{1601, 4104};
  const auto inputs = [&](unsigned seed) {
    std::vector<DeviceTensor> tensors;
    tensors.emplace_back(HostTensor::random(DType::kBFloat16, shape, seed), 3);
    tensors.emplace_back(HostTensor::random(DType::kBFloat16, {shape[1]}, seed + 1), 3);
    return tensors;
  };
  const std::vector<DeviceTensor> source = inputs(1), late = inputs(3);
  const DeviceTensor y(HostTensor(DType::kBFloat16, shape), 3);
  const auto run = [&](const std::vector<DeviceTensor>& in) {
    modulated_layernorm({in[0].view()}, {.scale = in[1].view()}, 1e-6F, {}, y.view());
    return y.bytes();
  };
  const Bytes expected = run(source);
  LateCopies copies;
  copies.add(late, source);
  copies.launch();
  EXPECT_TRUE(run(late) == expected);
}

TEST_P(Gpu, Nvfp4ScalesAreReadAndDerivedAsOnTheCpu) {
  for (const int width : {1, 136, 3072, 20001}) {
    for (const int offset : {0, 3}) {
      SCOPED_TRACE(::testing::Message() << width << " " << offset);
      const Dims shape{2, 3, width};
      const HostTensor x = HostTensor::random(DType::kBFloat16, shape, 1),
                       y(DType::kFloat32, shape);
      const HostQuantized host(shape, kNvfp4);
      derive_global_scale(x.view(), host.global_scale.view());
      quantize(x.view(), {host.view()});
      HostTensor unswizzled(DType::kUInt8, {2, 3, (width + 15) / 16});
      auto* codes = static_cast<std::uint8_t*>(unswizzled.view().data);
      for (std::size_t i = 0; i < unswizzled.bytes().size(); ++i) codes[i] = 0x30 + i % 23;
      dequantize({host.data.view(), unswizzled.view(), kNvfp4, host.global_scale.view()}, y.view());

      const DeviceTensor input(x, offset), data(host.data, offset), scale(unswizzled, offset);
      const DeviceTensor global_scale(HostTensor(DType::kFloat32, {1}));
      const DeviceTensor out(HostTensor(DType::kFloat32, shape), offset);
      derive_global_scale(input.view(), global_scale.view());
      dequantize({data.view(), scale.view(), kNvfp4, global_scale.view()}, out.view());
      EXPECT_EQ(global_scale.bytes(), host.global_scale.bytes());
      EXPECT_EQ(out.bytes(), y.bytes());
    }
  }
}

TEST_P(Gpu, Fp8HasTheBytesOfTheCpuAndStaysInsideItsBuffers) {
  const auto check_scheme = [](const RowProblem& p, const HostTensor& y, const Scheme& scheme,
                               int offset) {
    const HostQuantized host(y.view().shape, scheme);
    const DeviceTensor data(host.data, offset);
    const DeviceTensor scale(host.scale, offset);
    const QuantizedView q{data.view(), scale.view(), scheme};
    const auto expect_the_cpu_bytes = [&] {
      EXPECT_EQ(data.bytes(), host.data.bytes());
      EXPECT_EQ(scale.bytes(), host.scale.bytes());
    };
    quantize(y.view(), {host.view()});
    quantize(p.y.view(), {q});
    expect_the_cpu_bytes();
    QuantizedOutput fused{q};
    const auto fuse = [&] {
      swiglu(p.in(12), -1, fused);
      p.norm(fused);
      expect_the_cpu_bytes();
    };
    const DeviceTensor scratch(y, offset);
    fused.scratch = scratch.view();
    fuse();
    if (scheme.block_rows != 1) {
      fused.static_scale = q.scale;
      fuse();
    }
    const HostTensor decoded(y.view().dtype, y.view().shape);
    dequantize(host.view(), decoded.view());
    dequantize(q, p.r.view());
    EXPECT_EQ(p.r.bytes(), decoded.bytes());
  };
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (const int width : {1, 7, 136, 1368, 3072, 20001, 40000}) {
      for (const int offset : {0, 3}) {
        SCOPED_TRACE(::testing::Message() << name_of(dtype) << " " << width << " " << offset);
        const RowProblem p(dtype, {2, 3, width}, offset);
        p.norm(p.y.view());
        const HostTensor y = HostTensor::of(dtype, {2, 3, width}, p.y.bytes());
        for (const Scheme& scheme : kFp8Schemes) check_scheme(p, y, scheme, offset);
      }
    }
  }
}

/// Rows that between them take every route through the sampler. One has too many ties for a list.
struct SamplingProblem {
  static constexpr std::int64_t kRows = 8;

  SamplingProblem(DType dtype, std::int64_t width, int offset, unsigned seed = 0) {
    HostTensor logits = HostTensor::random(dtype, {kRows, width}, seed);
    for (std::int64_t column = 0; column < width; column += 3) logits.set(column, 9);
    logits.set(kRows * width - 1, NAN);
    const auto add = [&]<class Element>(DType type, std::vector<Element> values) {
      inputs.emplace_back(HostTensor::of(type, {kRows}, values), offset);
    };
    const float p = seed == 0 ? 0.3F : 0.9F;
    inputs.emplace_back(logits, offset);
    add(DType::kFloat32, std::vector<float>{1, 0, 1, 2, 1, 1, 0.5, 1});
    add(DType::kInt32, std::vector<int>{20, 0, 50, 128, 5000, 0, 0, 9});
    add(DType::kFloat32, std::vector<float>{1, 1, p, p, p, 1, p, 1});
    add(DType::kInt64, std::vector<std::int64_t>(kRows, seed));
  }

  std::vector<Bytes> run() const {
    const SamplingOptions options{inputs[1].view(), inputs[2].view(), inputs[3].view(), 0.001};
    sample_with_info(inputs[0].view(), options, {inputs[4].view()},
                     {ids.view(), logprob.view(), valid.view()});
    return {ids.bytes(), logprob.bytes(), valid.bytes()};
  }

  std::vector<DeviceTensor> inputs;
  DeviceTensor ids{HostTensor(DType::kInt64, {kRows})};
  DeviceTensor logprob{HostTensor(DType::kFloat32, {kRows})};
  DeviceTensor valid{HostTensor(DType::kBool, {kRows})};
};

void sample_at_two_alignments(std::initializer_list<int> widths) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (const int width : widths) {
      SCOPED_TRACE(std::string(name_of(dtype)) + " " + std::to_string(width));
      const std::vector<Bytes> aligned = SamplingProblem(dtype, width, 0).run();
      EXPECT_EQ(aligned[2], (Bytes{1, 1, 1, 1, 1, 1, 1, 0}));
      EXPECT_EQ(SamplingProblem(dtype, width, 3).run(), aligned);
    }
  }
}

TEST_P(Gpu, TheSamplerStaysInsideItsBuffersAtAnyAlignment) {
  sample_at_two_alignments({1, 7, 1001, 9000});
}

TEST_P(Gpu, TheSamplerTakesWideRows) { sample_at_two_alignments({50257, 400000}); }

/// With a number for k, rows are only streamed. The first has too many ties, and is read again.
TEST_P(Gpu, TheSamplerDrawsTheSameWithOneKAsWithAKForEachRow) {
  constexpr std::int64_t kRows = 4;
  const DeviceTensor ks(HostTensor::of(DType::kInt32, {kRows}, std::vector<int>(kRows, 20)));
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (const int width : {33, 1001, 50257}) {
      SCOPED_TRACE(std::string(name_of(dtype)) + " " + std::to_string(width));
      HostTensor values = HostTensor::random(dtype, {kRows, width}, 0);
      for (std::int64_t column = 0; column < width; column += 3) values.set(column, 9);
      const DeviceTensor logits(values, 3);
      const auto draw = [&](const PerRow<std::int64_t>& k) {
        const DeviceTensor ids(HostTensor(DType::kInt64, {kRows}));
        sample(logits.view(), {.top_k = k, .top_p = 0.9}, {.seed = 1}, ids.view());
        return ids.bytes();
      };
      EXPECT_EQ(draw(20), draw(ks.view()));
    }
  }
}

TEST_P(Gpu, NothingIsReadBeforeThePredecessorHasFinished) {
  std::vector<Operator> operators = {
      [](const RowProblem& p) { p.norm(p.y.view()); },
      [](const RowProblem& p) { p.norm(QuantizedOutput{p.nvfp4()}); },
      [](const RowProblem& p) {  // This scale is FP32.
        modulated_layernorm({p.in(0), p.in(1)}, {.scale = p.in(6)}, 1e-6F, p.r.view(), p.y.view());
      },
      [](const RowProblem& p) { quantize(p.in(0), {p.nvfp4()}); },
      [](const RowProblem& p) { dequantize(p.nvfp4(), p.y.view()); },
      [](const RowProblem& p) { dequantize(p.fp8(), p.y.view()); },
      [](const RowProblem& p) { derive_global_scale(p.in(0), p.fp8_tensor().scale); },
      [](const RowProblem& p) { quantize(p.in(0), {p.fp8()}); },
      [](const RowProblem& p) { quantize(p.in(0), {p.fp8_tensor()}); },
      [](const RowProblem& p) {
        quantize(p.in(0), {p.fp8_tensor(), p.in(10)});
      },
      [](const RowProblem& p) {
        p.norm(QuantizedOutput{p.fp8_tensor(), p.in(10)});
      }};
  operators.insert(operators.end(), std::begin(kCoreOperators), std::end(kCoreOperators));
  for (const int offset : {0, 1}) {
    for (const auto& run : operators) {
      const RowProblem source(DType::kBFloat16, {2, 2, 3072}, offset, 100);
      const RowProblem late(DType::kBFloat16, {2, 2, 3072}, offset, 200);
      quantize(source.in(1), {source.nvfp4()});
      quantize(source.in(1), {source.fp8()});
      run(late);  // The first launch of a kernel loads it, which would hide a race.

      LateCopies copies;
      copies.add(late.inputs, source.inputs);
      copies.add(late.parts, source.parts);
      copies.launch();
      run(late);
      run(source);
      EXPECT_EQ(late.outputs(), source.outputs());
    }
  }
}

TEST_P(Gpu, TheSamplerReadsNothingBeforeThePredecessorHasFinished) {
  const SamplingProblem source(DType::kBFloat16, 9000, 0, 1);
  const SamplingProblem late(DType::kBFloat16, 9000, 0);
  EXPECT_NE(late.run(), source.run());
  LateCopies copies;
  copies.add(late.inputs, source.inputs);
  copies.launch();
  const std::vector<Bytes> results = late.run();
  EXPECT_EQ(results, source.run());
}

TEST_P(Gpu, ABadDeviceIsAnErrorAndLeavesNoneBehind) {
  EXPECT_THROW(backend_name(Device::cuda(999)), DeviceError);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

}  // namespace
}  // namespace spotweld::testing
