// Times the tilings of the Hopper matmul on random problems, for scripts/fit_tile_model.py.
//
// It prints a CSV row for each tiling, with its time and its terms of the cost model. Every launch
// takes operands that are not in L2, and a tiling's launches run back to back in a CUDA graph.
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "gemm/linear_kernels.hpp"
#include "gemm/scaled_kernels.cuh"
#include "gemm/schedule/cost_model.hpp"
#include "gpu/runtime/launch.cuh"

namespace {

using namespace spotweld;
using namespace spotweld::gemm;
using gpu::check;

constexpr std::int64_t kWidths[] = {128,  256,  512,  1024,  1536,  2048,  2112,
                                    2560, 3072, 3584, 4096,  4608,  5120,  6144,
                                    7168, 8192, 9728, 12288, 14336, 19456, 24576};
constexpr ClusterShape kClusters[] = {
    {1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {2, 2, 1}, {1, 4, 1}, {4, 1, 1}, {1, 1, 2}, {1, 1, 3},
    {1, 1, 4}, {1, 1, 5}, {1, 1, 6}, {1, 1, 7}, {1, 1, 8}, {1, 2, 2}, {2, 1, 2}, {1, 2, 3},
    {2, 1, 3}, {1, 2, 4}, {2, 1, 4}, {1, 4, 2}, {4, 1, 2}, {2, 2, 2}};

/// Fills memory with roughly normal values. Zeros would draw less power, and so run faster.
template <class T>
__global__ void fill(T* values, std::int64_t count, float deviation) {
  for (std::int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    std::uint64_t bits = (i + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93;
    const float sum_of_bytes = __dp4a(static_cast<unsigned>(bits >> 32), 0x01010101U, 0U);
    values[i] = static_cast<T>((sum_of_bytes - 510) / 148 * deviation);
  }
}

/// Keeps the GPU busy while the rest of a graph is launched.
__global__ void delay() { __nanosleep(3000); }

/// Hands out random matrices from a ring of memory that is far larger than L2.
template <class T>
class Pool {
 public:
  Pool(DType dtype, float deviation) : dtype_(dtype) {
    check(cudaMalloc(&memory_, kBytes));
    fill<<<2048, 256>>>(reinterpret_cast<T*>(memory_), kBytes / sizeof(T), deviation);
  }

  Matrix take(std::int64_t rows, std::int64_t columns) {
    const std::int64_t row_bytes = columns * sizeof(T), bytes = round_up(rows * row_bytes, 1024);
    if (used_ + bytes > kBytes) used_ = 0;
    used_ += bytes;
    return {{memory_ + used_ - bytes, 1, dtype_, true}, row_bytes};
  }

 private:
  static constexpr std::int64_t kBytes = std::int64_t{2} << 30;
  DType dtype_;
  std::byte* memory_ = nullptr;
  std::int64_t used_ = 0;
};

class Timer {
 public:
  explicit Timer(const gpu::Queue& queue) : queue_(queue) { check(cudaDeviceSynchronize()); }

  /// Returns each tiling's microseconds. A graph is built while the ones before it run.
  std::vector<float> time(const Problem& problem, const std::vector<Tiling>& tilings, int repeats) {
    const auto stream = static_cast<cudaStream_t>(queue_.stream());
    std::vector<Run> runs(tilings.size());
    for (std::size_t i = 0; i < runs.size(); ++i) {
      Run& run = runs[i];
      for (cudaEvent_t* event : {&run.start, &run.end}) check(cudaEventCreate(event));
      check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
      delay<<<1, 1, 0, stream>>>();
      check(cudaEventRecordWithFlags(run.start, stream, cudaEventRecordExternal));
      for (int repeat = 0; repeat < repeats; ++repeat) launch(problem, tilings[i]);
      check(cudaEventRecordWithFlags(run.end, stream, cudaEventRecordExternal));
      cudaGraph_t graph;
      check(cudaStreamEndCapture(stream, &graph));
      check(cudaGraphInstantiate(&run.graph, graph));
      check(cudaGraphDestroy(graph));
      check(cudaGraphLaunch(run.graph, stream));
    }
    check(cudaStreamSynchronize(stream));
    std::vector<float> microseconds;
    for (const Run& run : runs) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, run.start, run.end));
      microseconds.push_back(1000 * milliseconds / repeats);
      check(cudaGraphExecDestroy(run.graph));
      for (cudaEvent_t event : {run.start, run.end}) check(cudaEventDestroy(event));
    }
    return microseconds;
  }

 private:
  struct Run {
    cudaEvent_t start, end;
    cudaGraphExec_t graph;
  };

  void launch(const Problem& problem, const Tiling& tiling) {
    const Tile& tile = kTiles[tiling.tile];
    const std::int64_t m = problem.m, n = problem.n, k = problem.k;
    EpilogueParams epilogue{{}, Activation::kNone, {}, outputs_.take(m, tile.gated ? n / 2 : n)};
    if (problem.has_residual) epilogue.residual = halves_.take(m, n);
    if (problem.has_activation) epilogue.activation = Activation::kTanhGelu;
    if (!tile.scaled) {
      const LinearParams p{{m, n, k}, halves_.take(m, k), halves_.take(n, k), epilogue};
      if (tile.gated) return gated_linear_sm90(p, Activation::kSilu, tiling, queue_);
      return linear_sm90(p, tiling, queue_);
    }
    const FastDivmod one(1), block(kGroupColumns);
    const std::int64_t blocks = ceil_div(k, kGroupColumns), padded_m = round_up(m, 4);
    // As FP8_GROUP lays them out, the scales of x are column-major.
    Matrix x_scales = scales_.take(blocks, padded_m);
    x_scales.first.step = padded_m, x_scales.stride_bytes = sizeof(float);
    const ScaledParams p{
        .shape = {m, n, k},
        .a = {codes_.take(m, k), x_scales, one, block},
        .b = {codes_.take(n, k), scales_.take(ceil_div(n, kGroupColumns), blocks), block, block},
        .epilogue = epilogue};
    scaled_sm90(p, DefaultOutput{epilogue}, tiling, queue_);
  }

  const gpu::Queue& queue_;
  Pool<__nv_bfloat16> halves_{DType::kBFloat16, 1}, outputs_{DType::kBFloat16, 1};
  Pool<__nv_fp8_e4m3> codes_{DType::kFloat8E4M3, 128};
  Pool<float> scales_{DType::kFloat32, 0.01F};
};

/// The tilings of the list's tiles, in any cluster, that the model finds the most promising.
std::vector<Tiling> promising_tilings(std::span<const Candidate> list, const Problem& problem,
                                      const Hardware& hardware) {
  constexpr std::size_t kPerTile = 10;
  const auto cycles = [&](const Tiling& t) { return estimate_cycles(t, problem, hardware); };
  std::vector<Tiling> all;
  for (int index = 0; index < std::ssize(kTiles); ++index) {
    if (std::ranges::count(list, index, &Candidate::tile) == 0) continue;
    std::vector<Tiling> own;
    for (const ClusterShape& cluster : kClusters) {
      for (const bool shares_sm : {false, true}) {
        if (cluster.splits > 1 && !kTiles[index].can_split()) continue;
        if (cluster.rows > 1 && kTiles[index].gated) continue;
        if (shares_sm && !kTiles[index].fits_two_per_sm()) continue;
        const auto tilings = tilings_of({index, cluster, shares_sm}, problem, hardware);
        own.insert(own.end(), tilings.begin(), tilings.end());
      }
    }
    std::ranges::sort(own, {}, cycles);
    all.insert(all.end(), own.begin(), own.begin() + std::min(own.size(), kPerTile));
  }
  std::ranges::sort(all, {}, cycles);
  std::erase_if(all, [&, limit = 1.4 * cycles(all[0])](auto& t) { return cycles(t) > limit; });
  return all;
}

/// Spells a candidate as tiles.hpp does.
std::string source_of(const Candidate& candidate) {
  using std::to_string;
  const Tile& tile = kTiles[candidate.tile];
  const auto [rows, columns, splits] = candidate.cluster;
  std::string text = to_string(tile.rows) + ", " + to_string(tile.columns);
  if (tile.wgmmas > 1 && !tile.ping_pong) text += ", " + to_string(tile.wgmmas);
  text = tile.transposed ? "transposed(" + text + ")" : "{" + text + "}";
  if (tile.ping_pong) text = "ping_pong(" + text + ")";
  if (tile.staging_bytes != Tile().staging_bytes) text += ", " + to_string(tile.staging_bytes);
  if (tile.scaled) text = "scaled(" + text + ")";
  if (tile.gated) text = "gated(" + text + ")";
  return "{index_of(" + text + "), {" + to_string(rows) + ", " + to_string(columns) + ", " +
         to_string(splits) + (candidate.shares_sm ? "}, true}" : "}}");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return std::fputs("Usage: spotweld_tile_sweep SECONDS SEED\n", stderr), 2;
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const gpu::Queue queue(Device::cuda(), stream);
  if (!queue.has_wgmma()) return std::fputs("This needs a Hopper GPU and sm_90a.\n", stderr), 1;
  const Hardware hardware = Hardware::of(queue);
  int kilohertz = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, 0));
  const double cycles_per_microsecond = kilohertz / 1000.0;
  Timer timer(queue);

  const Problem any{4096, 4096, 4096};
  std::printf("list,problem,candidate,tile_rows,cycles");
  for_each_term(plan_tiles(kCandidates, any, hardware), any, hardware,
                [](Resource resource, const char* name, double, Weights) {
                  std::printf(",%d:%s", resource, name);
                });
  std::puts("");

  const std::pair<const char*, std::span<const Candidate>> lists[] = {
      {"kCandidates", kCandidates},
      {"kScaledCandidates", kScaledCandidates},
      {"kGatedCandidates", kGatedCandidates}};
  std::mt19937 random(std::atoi(argv[2]));
  const auto width = [&] { return kWidths[random() % std::size(kWidths)]; };
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(std::atoi(argv[1]));
  for (int number = 0; std::chrono::steady_clock::now() < end; ++number) {
    const bool gated = number % 9 == 8;
    const auto& [name, list] = lists[gated ? 2 : number % 2];
    std::uniform_real_distribution exponent(std::log2(gated ? 129 : 17), 13.0);
    const Problem problem{std::llround(std::exp2(exponent(random))), width(), width(),
                          !gated && random() % 5 == 0, !gated && random() % 8 == 0};
    std::vector<Tiling> tilings = promising_tilings(list, problem, hardware);
    // The longest matmuls would take most of the sweep, and their tilings differ least. Long ones
    // run for long enough to reach the power limit, as they do in a model.
    const double expected = estimate_cycles(tilings[0], problem, hardware) / cycles_per_microsecond;
    if (expected > 500) continue;
    std::ranges::shuffle(tilings, random);  // The clock falls as the GPU heats up.
    const auto times = timer.time(
        problem, tilings, expected > 150 ? 1500 / expected : std::min(300 / expected, 20.0));
    for (std::size_t i = 0; i < tilings.size(); ++i) {
      std::printf("%s,%d %ldx%ldx%ld,\"%s\",%d,%.0f", name, number, problem.m, problem.n, problem.k,
                  source_of(tilings[i]).c_str(), tilings[i].tile_rows,
                  times[i] * cycles_per_microsecond);
      for_each_term(
          tilings[i], problem, hardware,
          [](Resource, const char*, double value, Weights) { std::printf(",%g", value); });
      std::puts("");
    }
  }
}
