// The entry points of apply_rotary_pos_emb, qk_norm_rope, and the variants for a paged cache and
// for video. All of them fill in RopeParams and run the same kernel.
#include "spotweld/rope.hpp"

#include <algorithm>
#include <cmath>
#include <string>

#include "core/check.hpp"
#include "core/indices.hpp"
#include "rope/rope_params.hpp"
#include "rope/video_rope.hpp"

namespace spotweld {
namespace {

constexpr std::int64_t kIndexLimit = std::int64_t{1} << 31;

std::int64_t batch_of(const TensorView& q) { return q.rank() == 4 ? q.shape[0] : 1; }

/// Checks that `tensor` has the dtype and shape of q, except for the number of heads.
void check_matches_q(const Argument& argument, const TensorView& tensor, const TensorView& q) {
  Dims expected = q.shape;
  if (tensor.rank() != q.rank()) {
    argument.fail("rank", "that of q, " + to_string(q.rank()), to_string(tensor.rank()));
  }
  expected[-2] = tensor.shape[-2];
  argument.dtype({q.dtype}).shape(expected);
}

void check_inputs(Check& check, const QueriesAndKeys& in) {
  const Argument q = check.input("q", in.q).floating();
  if (in.q.rank() != 3 && in.q.rank() != 4) {
    q.fail("shape", "[batch, seq_len, heads, head_dim] or [tokens, heads, head_dim]",
           to_string(in.q.shape));
  }
  check_matches_q(check.input("k", in.k), in.k, in.q);
}

/// Each output may alias its own input. It may not alias the other input, which other threads are
/// reading.
void check_outputs(Check& check, const QueriesAndKeys& in, const QueriesAndKeys& out, DType dtype) {
  check.output("q_out", out.q, &in.q).dtype({dtype}).shape(in.q.shape);
  check.output("k_out", out.k, &in.k).dtype({dtype}).shape(in.k.shape);
}

/// Validates the norm, and returns true if the weights' length says that it spans all of a token's
/// heads.
bool check_norm(Check& check, const QkNorm& norm, const QueriesAndKeys& in) {
  const std::int64_t head_dim = in.q.shape[-1];
  const Dims head{head_dim};
  const Dims all_q{in.q.shape[-2] * head_dim};
  const Dims all_k{in.k.shape[-2] * head_dim};
  const Argument q = check.input("q_weight", norm.q_weight).dtype({in.q.dtype, DType::kFloat32});
  if (norm.q_weight.shape != head && norm.q_weight.shape != all_q) {
    q.fail("shape", to_string(head) + " for each head or " + to_string(all_q) + " across heads",
           to_string(norm.q_weight.shape));
  }
  // With a single query head both lengths are the same, so the key weight decides.
  const bool across =
      head == all_q ? norm.k_weight.shape == all_k && all_k != head : norm.q_weight.shape == all_q;
  check.input("k_weight", norm.k_weight)
      .dtype({in.q.dtype, DType::kFloat32})
      .shape(across ? all_k : head);
  check.finite_and_not_negative("eps", norm.eps);
  check.finite("weight_offset", norm.weight_offset);
  return across;
}

void check_rotation(Check& check, const Rotation& rotation, const TensorView& q) {
  const Dims& shape = rotation.cos.shape;
  const std::int64_t batch = batch_of(q);
  const std::int64_t length = q.shape[-3];
  const Argument cos = check.input("cos", rotation.cos).dtype({q.dtype, DType::kFloat32});
  if (shape.rank() != 2 && (shape.rank() != 3 || (shape[0] != 1 && shape[0] != batch))) {
    cos.fail("shape", "[rows, pairs] or [" + to_string(batch) + ", rows, pairs]", to_string(shape));
  }
  if (2 * shape[-1] > q.shape[-1]) {
    cos.fail("shape",
             "at most head_dim / 2 = " + to_string(q.shape[-1] / 2) +
                 " wide (slice a table that holds each angle twice)",
             to_string(shape));
  }
  if (!rotation.position_ids && shape[-2] < length) {
    cos.fail("shape",
             "at least " + to_string(length) + " rows long, one for each token of the sequence",
             to_string(shape));
  }
  check.input("sin", rotation.sin).like(rotation.cos);

  const Argument ids =
      check.input("position_ids", rotation.position_ids).dtype({DType::kInt32, DType::kInt64});
  if (!rotation.position_ids) return;
  const Dims& given = rotation.position_ids->shape;
  if (given != Dims{length} && given != Dims{1, length} && given != Dims{batch, length}) {
    ids.fail("shape", to_string(Dims{length}) + " or " + to_string(Dims{batch, length}),
             to_string(given));
  }
}

void bind(RopeParams& p, int tensor_index, const TensorView& in, const TensorView& out) {
  p.tensors[tensor_index].in = unmerged_rows(in);
  p.tensors[tensor_index].out = unmerged_rows(out);
  p.tensors[tensor_index].heads = in.shape[-2];
}

void bind(RopeParams& p, const QkNorm& norm) {
  for (const int tensor_index : {0, 1}) {
    const TensorView& weight = tensor_index == 0 ? norm.q_weight : norm.k_weight;
    p.tensors[tensor_index].weight = first_row(weight);
    p.tensors[tensor_index].inverse_norm_width =
        1 / std::max(static_cast<float>(weight.shape[0]), 1.0F);
  }
  p.eps = norm.eps;
  p.weight_offset = norm.weight_offset;
}

/// Binds q and k and runs a back end. The caller has already set the angles in `p`, and the norm
/// and v if there are any. A `write` takes the rotated keys to a cache.
void run(const Check& check, RopeParams& p, const QueriesAndKeys& in, const QueriesAndKeys& out,
         Stream stream, KvWriteParams* write = nullptr) {
  const std::int64_t tokens = batch_of(in.q) * in.q.shape[-3];
  const std::int64_t heads = in.q.shape[-2] + in.k.shape[-2] + p.tensors[RopeParams::kV].heads;
  p.head_dim = in.q.shape[-1];
  if (tokens == 0 || heads == 0 || p.head_dim == 0) return;
  if (tokens * heads >= kIndexLimit || heads * p.head_dim >= kIndexLimit) {
    check.fail("q shape", "below 2^31 in heads of all tokens, and in elements of one",
               to_string(in.q.shape));
  }
  bind(p, 0, in.q, out.q);
  bind(p, 1, in.k, out.k);
  p.tokens = tokens;
  p.sequence = FastDivmod(in.q.shape[-3]);
  if (in.q.device.is_cpu()) {
    return simd::dispatch([&]<simd::Isa kIsa> {
      rope_cpu<kIsa>(p);
      if (write) write_kv_cache_cpu<kIsa>(*write);
    });
  }
  const gpu::Queue queue(in.q.device, stream);
  if constexpr (gpu::kBuilt) {
    if (p.tables.position_ids || write) p.faults = {check, queue.fault_record()};
    if (!write) return rope_cuda(p, queue);
    write->faults = p.faults;
    rope_and_cache_cuda(p, *write, queue);
  }
}

/// Validates the inputs of a rotation by tables, and describes the norm and the angles.
RopeParams check_rope_inputs(Check& check, const QueriesAndKeys& in, const QkNorm* norm,
                             const Rotation& rotation) {
  RopeParams p;
  check_inputs(check, in);
  if (norm) p.across_heads = check_norm(check, *norm, in);
  check_rotation(check, rotation, in.q);

  if (norm) bind(p, *norm);
  p.tables = {unmerged_rows(rotation.cos), unmerged_rows(rotation.sin), {}, rotation.cos.shape[-2]};
  if (rotation.position_ids) {
    check_indices(check, Fault::kPositionId, *rotation.position_ids, p.tables.rows);
    p.tables.position_ids = unmerged_rows(*rotation.position_ids);
  }
  p.pairs = rotation.cos.shape[-1];
  p.interleaved = rotation.interleaved;
  return p;
}

void rope_with_tables(std::string_view op, const QueriesAndKeys& in, const QkNorm* norm,
                      const Rotation& rotation, const QueriesAndKeys& out, Stream stream) {
  Check check(op);
  RopeParams p = check_rope_inputs(check, in, norm, rotation);
  check_outputs(check, in, out, in.q.dtype);
  run(check, p, in, out, stream);
}

VideoAngles video_angles(const Check& check, const VideoRotation& r, const TensorView& q) {
  const Dims grid(r.grid);
  const Dims channels(r.channels);
  double tokens = 1;
  for (const std::int64_t size : grid) {
    tokens *= static_cast<double>(std::max<std::int64_t>(size, 0));
  }
  if (tokens < 1 || tokens >= kIndexLimit || q.shape[-3] % static_cast<std::int64_t>(tokens) != 0) {
    check.fail("[ppf, pph, ppw]",
               "positive, with a product that divides the " + to_string(q.shape[-3]) + " tokens",
               to_string(grid));
  }
  const auto legal = [&](std::int64_t count) {
    return count >= 0 && count <= q.shape[-1] && count % 2 == 0;
  };
  if (!std::all_of(channels.begin(), channels.end(), legal) ||
      channels[0] + channels[1] + channels[2] != q.shape[-1]) {
    check.fail("the channel counts", "even, with a sum of head_dim = " + to_string(q.shape[-1]),
               to_string(channels));
  }
  check.finite_and_above("base", r.base, 1);
  check.finite_and_above("factor", r.factor, 0);
  check.finite("low", r.low);
  check.finite("high", r.high);
  check.finite("attention_factor", r.attention_factor);
  if (r.factor == 1 && r.attention_factor != 1) {
    check.fail("attention_factor", "1 when factor is 1", to_string(r.attention_factor));
  }

  VideoAngles angles{.frequencies = {.log2_base = std::log2(r.base),
                                     .inverse_factor = 1 / r.factor,
                                     .amplitude = r.attention_factor},
                     .frames = FastDivmod(grid[0]),
                     .height = FastDivmod(grid[1]),
                     .width = FastDivmod(grid[2]),
                     .first_pair = {0, channels[0] / 2, (channels[0] + channels[1]) / 2},
                     .inverse_pairs = {}};
  angles.frequencies.set_ramp(r.low, r.high);
  for (int axis = 0; axis < 3; ++axis) {
    angles.inverse_pairs[axis] = 2 / std::max(static_cast<double>(channels[axis]), 2.0);
  }
  return angles;
}

}  // namespace

void apply_rotary_pos_emb(const QueriesAndKeys& in, const Rotation& rotation,
                          const QueriesAndKeys& out, Stream stream) {
  rope_with_tables("apply_rotary_pos_emb", in, nullptr, rotation, out, stream);
}

void qk_norm_rope(const QueriesAndKeys& in, const QkNorm& norm, const Rotation& rotation,
                  const QueriesAndKeys& out, Stream stream) {
  rope_with_tables("qk_norm_rope", in, &norm, rotation, out, stream);
}

void qk_norm_rope_and_cache(const QueriesAndKeys& in, const TensorView& v,
                            const std::optional<QkNorm>& norm, const Rotation& rotation,
                            const QueriesAndKeys& out, const KvCache& cache,
                            const TensorView& slots, Stream stream) {
  Check check("qk_norm_rope_and_cache");
  RopeParams p = check_rope_inputs(check, in, norm ? &*norm : nullptr, rotation);
  KvWriteParams write = check_kv_write(check, in.k, v, cache, slots);
  check_outputs(check, in, out, in.q.dtype);
  write.k = unmerged_rows(out.k);
  run(check, p, in, out, stream, write.tokens > 0 ? &write : nullptr);
}

void video_qk_norm_rope(const QueriesAndKeys& in, const TensorView& v,
                        const std::optional<QkNorm>& norm, const VideoRotation& rotation,
                        const QueriesAndKeys& out, const TensorView& v_out,
                        const std::optional<E4m3Multipliers>& multipliers, Stream stream) {
  Check check("fused_qk_rmsnorm_rope");
  RopeParams p;
  check_inputs(check, in);
  check_matches_q(check.input("v", v), v, in.q);
  if (norm) {
    const Argument q_weight("fused_qk_rmsnorm_rope", "q_weight", &norm->q_weight);
    const Argument k_weight("fused_qk_rmsnorm_rope", "k_weight", &norm->k_weight);
    q_weight.shape({in.q.shape[-2] * in.q.shape[-1]});
    k_weight.shape({in.k.shape[-2] * in.k.shape[-1]});
    p.across_heads = check_norm(check, *norm, in);
    bind(p, *norm);
  }
  p.video = video_angles(check, rotation, in.q);
  const DType dtype = multipliers ? DType::kFloat8E4M3 : in.q.dtype;
  check_outputs(check, in, out, dtype);
  check.output("v_out", v_out, &v).dtype({dtype}).shape(v.shape);
  if (multipliers) {
    check.finite("output_quant_scale", multipliers->qk);
    check.finite("v_quant_scale", multipliers->v);
    p.to_e4m3 = true;
    p.tensors[0].multiplier = p.tensors[1].multiplier = multipliers->qk;
    p.tensors[RopeParams::kV].multiplier = multipliers->v;
  }

  bind(p, RopeParams::kV, v, v_out);
  p.pairs = in.q.shape[-1] / 2;
  p.interleaved = rotation.interleaved;
  run(check, p, in, out, stream);
}

}  // namespace spotweld
