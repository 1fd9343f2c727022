// index_write on the GPU: a block to a token, and a thread to a channel.
//
// The last token of a pool needs the pool's others, whose own blocks may be writing them at that
// moment. So it looks for each among the call's tokens, and works those out again from the inputs,
// rounded as the cache would hold them. Only the rest are read from the cache.
#include "dsa/indexer/indexer_params.hpp"
#include "gpu/floats.cuh"
#include "gpu/ptx.cuh"
#include "gpu/runtime/launch.cuh"
#include "gpu/warp.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kWarps = 4;

/// The whole warp asks L2 for a row's first values.
__device__ void prefetch_row(const Row& row, std::int64_t width) {
  const std::int64_t column = 32 * lane_id();
  if (column < width) prefetch_l2(row.data + column * row.step * size_of(row.dtype));
}

/// The whole warp finds the token that writes the entry `back` places before token `t`'s. It may
/// have another row of the table, which lists the same page.
__device__ std::int64_t find_earlier(const IndexWriteParams& p, std::int64_t t, const Token& token,
                                     int back) {
  const Paging& tokens = p.tokens;
  const std::uint32_t position = token.length - 1 - back;
  const auto is_it = [&](std::int64_t index) {
    if (index < 0 || index >= tokens.count) return false;
    const Token other = tokens[index];
    return other.length == position + 1 &&
           (other.pages.data == token.pages.data ||
            p.keys.find(other, position).data == p.keys.find(token, position).data);
  };
  if (is_it(t - back)) return t - back;
  for (std::int64_t first = 0; first < tokens.count; first += kWarpSize) {
    const unsigned found = __ballot_sync(kFullMask, is_it(first + lane_id()));
    if (found != 0) return first + __ffs(found) - 1;
  }
  return -1;
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    index_write_kernel(const __grid_constant__ IndexWriteParams p) {
  __shared__ alignas(Source) std::byte memory[kMaxPoolSize * sizeof(Source)];
  auto* sources = reinterpret_cast<Source*>(memory);  // From the block's own token backwards.
  const std::int64_t t = blockIdx.x;
  const int size = p.pool_size.divisor();
  if (t == 0) {
    prefetch_row(warp_id() % 2 ? p.norm_bias : p.norm_weight, p.width);
    if (warp_id() < size) prefetch_row(p.ape[warp_id()], p.width);
  }
  pdl_wait();
  pdl_launch_dependents();  // Not sooner, as a layer's next matmul does not wait.
  const Token token = p.tokens[t];
  if (token.length == 0) {
    if (token.is_lost && threadIdx.x == 0) p.tokens.report(t);
    return;
  }
  const auto [pools, tail] = p.pool_size(token.length);

  for (int back = warp_id(); back < (tail == 0 ? size : 1); back += kWarps) {
    const std::int64_t other = back == 0 ? t : find_earlier(p, t, token, back);
    Source source;
    if (other >= 0) {
      source = p.fresh(other, [&](auto term) {
        float total = 0;
        for (std::int64_t first = lane_id(); first < p.width; first += 4 * kWarpSize) {
          total += Floats<4>::from([&](int i) {
                     const std::int64_t column = first + i * kWarpSize;
                     const float value = term(min(column, p.width - 1));
                     return column < p.width ? value : 0;
                   }).sum();
        }
        return lane_reduce(total, kWarpSize, [](float a, float b) { return a + b; });
      });
    } else if (const Row entry = p.keys.find(token, token.length - 1)) {
      source = p.stored(entry, back);
      prefetch_row(source.key, 2 * p.width);
    }
    if (lane_id() == 0) sources[back] = source;
  }
  const Row entry = p.keys.find(token, token.length - 1);
  __syncthreads();
  if (!entry) {
    if (threadIdx.x == 0) p.tokens.report(t);
    return;
  }

  for (std::int64_t column = threadIdx.x; column < p.width; column += blockDim.x) {
    const KeyAndGate own = p.read(sources[0], column);
    if (tail == 0) {
      const float key = p.pooled(column, [&](int member) { return sources[size - 1 - member]; });
      set_value(p.pools.find(token, pools - 1), column, key);
    }
    p.store(entry, column, own);
  }
}

}  // namespace

void index_write_cuda(const IndexWriteParams& p, const Queue& queue) {
  launch(index_write_kernel, {.grid = dim3(p.tokens.count), .block = kWarps * kWarpSize}, queue, p);
}

}  // namespace spotweld::dsa
