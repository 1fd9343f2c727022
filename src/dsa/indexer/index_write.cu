// index_write on the GPU. A CTA handles one token. First a warp for each token that it needs
// computes the LayerNorm statistics, and then a thread for each channel normalizes, pools and
// stores. The arithmetic is FP32, and what the cache holds is rounded to its dtype.
//
// The token that completes a pool needs the pool's other members, but their own CTAs may be writing
// them at that moment. To avoid a race without a second launch, it looks for each member among the
// call's tokens, and recomputes those that it finds from the inputs. It reads from the cache only
// the members that an earlier call wrote.
#include "dsa/indexer/indexer_params.hpp"
#include "gpu/floats.cuh"
#include "gpu/ptx.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/warp.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kWarps = 4;

/// The warp prefetches the first 1024 values of a row into L2.
__device__ void prefetch_row(const Row& row, std::int64_t width) {
  const std::int64_t column = 32 * lane_id();
  if (column < width) prefetch_l2(row.data + column * row.step * size_of(row.dtype));
}

/// Returns the token of this call that is `distance` positions before token `t`, or -1 if there is
/// none. A token of another sequence counts if its row of the page table lists the same page. All
/// lanes of the warp must call this.
__device__ std::int64_t find_in_call(const IndexWriteParams& p, std::int64_t t, const Token& token,
                                     int distance) {
  const PageTable& table = p.page_table;
  const std::uint32_t position = token.length - 1 - distance;
  const auto matches = [&](std::int64_t index) {
    if (index < 0 || index >= table.num_tokens) return false;
    const Token other = table.token(index);
    return other.length == position + 1 &&
           (other.page_ids.data == token.page_ids.data ||
            p.keys.find(other, position).data == p.keys.find(token, position).data);
  };
  // A sequence's tokens are usually consecutive in the call, which saves the search.
  if (matches(t - distance)) return t - distance;
  for (std::int64_t first = 0; first < table.num_tokens; first += kWarpSize) {
    const unsigned found = __ballot_sync(kFullMask, matches(first + lane_id()));
    if (found != 0) return first + __ffs(found) - 1;
  }
  return -1;
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    index_write_kernel(const __grid_constant__ IndexWriteParams p) {
  __shared__ alignas(KeySource) std::byte smem[kMaxPoolSize * sizeof(KeySource)];
  // sources[i] is for the token i positions before this CTA's own.
  auto* sources = reinterpret_cast<KeySource*>(smem);
  const std::int64_t t = blockIdx.x;
  const int pool_size = p.pool_size.divisor();
  if (t == 0) {
    prefetch_row(warp_id() % 2 ? p.norm_bias : p.norm_weight, p.width);
    if (warp_id() < pool_size) prefetch_row(p.ape[warp_id()], p.width);
  }
  pdl_wait();
  // This must follow the wait, because the layer's q_proj matmul skips its own (see layer.cpp).
  pdl_launch_dependents();
  const Token token = p.page_table.token(t);
  if (token.length == 0) {
    if (token.out_of_range && threadIdx.x == 0) p.page_table.report_fault(t);
    return;
  }
  const auto [pools, tail] = p.pool_size(token.length);

  for (int distance = warp_id(); distance < (tail == 0 ? pool_size : 1); distance += kWarps) {
    const std::int64_t other = distance == 0 ? t : find_in_call(p, t, token, distance);
    KeySource source;
    if (other >= 0) {
      source = p.from_input(other, [&](auto term) {
        float total = 0;
        for (std::int64_t first = lane_id(); first < p.width; first += 4 * kWarpSize) {
          total += Floats<4>::from([&](int i) {
                     const std::int64_t column = first + i * kWarpSize;
                     const float value = term(min(column, p.width - 1));
                     return column < p.width ? value : 0;
                   }).sum();
        }
        return lane_sum(total, kWarpSize);
      });
    } else if (const Row entry = p.keys.find(token, token.length - 1)) {
      source = p.from_cache(entry, distance);
      prefetch_row(source.key, 2 * p.width);
    }
    if (lane_id() == 0) sources[distance] = source;
  }
  const Row entry = p.keys.find(token, token.length - 1);
  __syncthreads();
  if (!entry) {
    if (threadIdx.x == 0) p.page_table.report_fault(t);
    return;
  }

  for (std::int64_t column = threadIdx.x; column < p.width; column += blockDim.x) {
    const KeyAndGate own = p.read(sources[0], column);
    if (tail == 0) {
      const float key =
          p.pooled_key(column, [&](int member) { return sources[pool_size - 1 - member]; });
      set_value(p.pools.find(token, pools - 1), column, key);
    }
    p.store(entry, column, own);
  }
}

}  // namespace

void index_write_cuda(const IndexWriteParams& p, const Queue& queue) {
  launch(index_write_kernel, {.grid = dim3(p.page_table.num_tokens), .block = kWarps * kWarpSize},
         queue, p);
}

}  // namespace spotweld::dsa
