// The general sampler on the CPU, with one thread per row. adjusted_task.hpp has the algorithm.
//
// The thread's workspace keeps the adjusted values of the first 131072 tokens. The others are
// adjusted again in each pass, so a row of any length needs no scratch.
#include "sampling/adjusted_task.hpp"
#include "sampling/row_tokens_cpu.hpp"
#include "simd/parallel.hpp"
#include "spotweld/sampling.hpp"

namespace spotweld {
namespace {

using namespace simd;

/// The Chunk of AdjustedRow::read().
struct LaneChunk : Columns {
  using Values = Floats;
  static constexpr int kSize = kLanes;

  SPOTWELD_INLINE Floats fetch(const Row& row) const {
    Floats values;
    with_dtype(row.dtype, [&]<class T> { values = load_as<T>(row, *this); });
    return values;
  }
  SPOTWELD_INLINE static Floats widen(const Floats& fetched, DType) { return fetched; }

  template <class Make>
  SPOTWELD_INLINE static Floats map(const Floats& x, Make make) {
    float lanes[kLanes];  // g++ vectorizes a loop over these, but not one over x[i].
    __builtin_memcpy(lanes, &x, sizeof lanes);
    return lane_by_lane([&](int i) { return make(i, lanes[i]); });
  }
};

class AdjustedValues {
 public:
  template <class Edit>
  void load(Edit edit, std::int64_t width) {
    edit(row_);
    for_each_chunk(width < kKeptColumns ? width : kKeptColumns,
                   [&](Columns columns) { kept_[columns.first / kLanes] = read(columns); });
  }

  static bool dense() { return true; }
  void prefetch(Columns) const {}
  SPOTWELD_INLINE Floats operator()(Columns columns) const {
    if (columns.first < kKeptColumns) return kept_[columns.first / kLanes];
    return read({columns.first, columns.count});  // The operands may have any strides.
  }

 private:
  static constexpr std::int64_t kKeptColumns = kWorkspaceBytes / sizeof(float);

  __attribute__((flatten, noinline)) Floats read(Columns columns) const {
    return row_.read(LaneChunk{columns});
  }

  AdjustedRow row_;
  Floats* kept_ = static_cast<Floats*>(thread_workspace());
};

/// The Tokens of AdjustedTask.
class AdjustedTokens : public RowTokens<AdjustedValues> {
 public:
  using Chunk = LaneChunk;

  explicit AdjustedTokens(const AdjustedParams& p) : RowTokens({}, p.grid.width, p.scale) {}

  static bool leads() { return true; }

  template <class Edit>
  float load(Edit edit) {
    values_.load(edit, width_);
    return row_max_ = find_maxima(maxima_);
  }

  float value_at(int column) const {
    return values_(chunk_at(column - column % kLanes, width_))[column % kLanes];
  }

  float top_k_threshold(std::uint32_t k, float lowest, float row_max) {
    const std::uint32_t groups = k < kGroups ? k : kGroups;
    const float guess = tokens_of(maxima_, kGroups, scale_)
                            .radix_select({groups, DType::kFloat32, lowest, lowest, row_max});
    return radix_select({k, DType::kFloat32, lowest, guess, row_max});
  }

  float largest_below(float limit) const {
    Floats largest = Floats::all(-kInfinity);
    for_each_chunk(width_, [&](Columns columns) {
      const Floats x = values_(columns);
      const auto below = [&](int i) { return x.part[i] < limit ? x.part[i] : splat(-kInfinity); };
      largest = greater(Floats::from(below), largest);
    });
    return largest_lane(largest);
  }

  template <class Visit>
  void for_each_best(int count, Visit visit) {
    Token best[kMaxTopLogprobs + 1];
    for (Token& token : best) token = {-kInfinity, 0};
    for_each(top_k_threshold(count, kLowestFinite, row_max_), [&](const Token& token) {
      int rank = count;
      for (; rank > 0 && best[rank - 1].value < token.value; --rank) best[rank] = best[rank - 1];
      best[rank] = token;
    });
    for (int rank = 0; rank < count; ++rank) visit(rank, best[rank]);
  }

  template <class Make>
  __attribute__((flatten, noinline)) void store(const Row& out, Make make) const {
    for_each_chunk(width_, [&](Columns columns) {
      const Floats made = make(static_cast<int>(columns.first), values_(columns));
      with_dtype(out.dtype, [&]<class T> { simd::store<T>(out, columns, made); });
    });
  }

 private:
  float maxima_[kGroups];
  float row_max_ = 0;
};

}  // namespace

template <>
void sample_adjusted_cpu<kThisIsa>(const AdjustedParams& p) {
  for_each_task(p.grid.rows, p.grid.rows * p.grid.width, [&](std::int64_t number) {
    RequestState state{};
    state.request = p.request(number);
    for (int name = 0; name < kOptionsWithPenalties; ++name) {
      state.values[name] = p.read_option(name, state.request);
    }
    state.options = p.resolve(state.request, state.values);
    AdjustedTokens tokens(p);
    AdjustedTask(p, state, tokens).run();
  });
  if (!p.verifies()) return;
  for (std::int64_t sequence = 0; sequence < p.grid.extent[1]; ++sequence) {
    p.end_at_first_rejection(sequence);
  }
}

}  // namespace spotweld
