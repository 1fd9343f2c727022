// index_write on the GPU: a block to a token, and a thread to a channel.
//
// The last token of a pool needs the pool's others, whose own blocks may be writing them at that
// moment. So it looks for each among the call's tokens, and works those out again from the inputs,
// rounded as the cache would hold them. Only the rest are read from the cache.
#include "dsa/indexer_params.hpp"
#include "gpu/launch.cuh"
#include "gpu/ptx.cuh"
#include "gpu/warp.cuh"

namespace spotweld::dsa {
namespace {

using namespace gpu;

constexpr int kWarps = 4;

struct Member {
  std::int64_t token;  ///< Among the call's, or negative.
  Moments moments;
};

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
    const unsigned found = __ballot_sync(kWholeWarp, is_it(first + this_lane()));
    if (found != 0) return first + __ffs(found) - 1;
  }
  return -1;
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    index_write_kernel(const __grid_constant__ IndexWriteParams p) {
  __shared__ Member members[kMaxPoolSize];  // From the block's own token backwards.
  const std::int64_t t = blockIdx.x;
  release_successor();
  wait_for_predecessor();
  const Token token = p.tokens[t];
  if (token.length == 0) return;
  const auto [pools, tail] = p.pool_size(token.length);
  const int size = p.pool_size.divisor();

  for (int back = this_warp(); back < (tail == 0 ? size : 1); back += kWarps) {
    Member member{back == 0 ? t : find_earlier(p, t, token, back)};
    if (member.token >= 0) {
      member.moments = p.moments(member.token, [&](auto term) {
        float total = 0;
#pragma unroll 4
        for (std::int64_t column = this_lane(); column < p.width; column += kWarpSize) {
          total += term(column);
        }
        return lane_reduce(total, kWarpSize, [](float a, float b) { return a + b; });
      });
    }
    if (this_lane() == 0) members[back] = member;
  }
  const Row entry = p.keys.find(token, token.length - 1);
  __syncthreads();
  if (!entry) return;

  for (std::int64_t column = threadIdx.x; column < p.width; column += blockDim.x) {
    const auto member = [&](int i) {
      const int back = size - 1 - i;
      const auto [other, moments] = members[back];
      if (other >= 0) return p.fresh(other, moments, column);
      Row earlier = entry;  // A pool lies in one page.
      earlier.data -= back * p.keys.rows.stride_bytes[0];
      return p.stored(earlier, column);
    };
    if (tail == 0) set_value(p.pools.find(token, pools - 1), column, p.pooled(column, member));
    p.store(entry, column, p.fresh(t, members[0].moments, column));
  }
}

}  // namespace

void index_write_cuda(const IndexWriteParams& p, const Queue& queue) {
  launch(index_write_kernel, {.grid = dim3(p.tokens.count), .block = kWarps * kWarpSize}, queue, p);
}

}  // namespace spotweld::dsa
