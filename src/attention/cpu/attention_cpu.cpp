// The CPU back end of attention. It cuts the rows of each sequence and KV head into tiles, and
// shares the tiles among the threads. A sequence's own number of queries picks its kernel, and the
// way that the work is shared changes no bit of the result.
#include <cstdint>

#include "attention/cpu/decode_cpu.hpp"
#include "attention/cpu/prefill_cpu.hpp"

namespace spotweld::fmha {
namespace {

/// Calls `run.operator()<Kernel>()` with the kernel for the call's longer sequences.
template <class Run>
void with_prefill_kernel(const Params& p, Run run) {
  if constexpr (kMayUseAmx) {
    if (p.kv.k.first.dtype == DType::kBFloat16 && has_amx())
      return run.template operator()<PrefillKernel<AmxProducts>>();
  }
  run.template operator()<PrefillKernel<FmaProducts>>();
}

/// How a call is divided among the threads.
class Schedule {
 public:
  explicit Schedule(const Params& p) : p_(p), threads_(thread_count()) {
    std::int64_t panels = 0, decode_tiles = 0;
    int decode_rows = 0, last_key = 0;
    for (int index = 0; index < p.num_sequences; ++index) {
      const Sequence s = p.sequence(index);
      if (s.queries == 0) continue;
      const auto [begin, end] = p.visible(s);
      const std::int64_t passes = ceil_div(rows_of(s), kMaxDecodeRows) * p.kv_heads;
      // The count matters only while it is small, and the cap keeps it from overflowing.
      const int keys = smaller(larger(end - begin, 1), 1 << 16);
      elements_ += passes * keys * (p.qk_dim + p.v_dim);
      if (is_prefill(s)) {
        panels += ceil_div(rows_of(s), kLanes) * p.kv_heads;
      } else {
        decode_tiles += passes;
        decode_rows = larger(decode_rows, smaller(rows_of(s), kMaxDecodeRows));
        last_key = larger(last_key, end);
      }
    }
    // A taller tile converts the keys less often, but fewer tiles are harder to share evenly.
    const std::int64_t wanted_tiles = threads_ == 1 ? 1 : kTilesForEachThread * threads_;
    if (panels > 0)
      with_prefill_kernel(p, [&]<class Kernel> {
        prefill_rows_ = kLanes * larger(smaller(panels / wanted_tiles, Kernel::max_panels(p)), 1);
      });

    result_size_ = decode_rows * PartialResult::row_size(p.v_dim);
    const int splits = splits_before(last_key);
    if (panels == 0 && decode_tiles < wanted_tiles && decode_tiles % threads_ != 0 &&
        decode_tiles * splits * result_size_ <= DecodeWorkspace::kSharedSize) {
      shared_splits_ = splits;
      merged_elements_ = decode_tiles * splits * result_size_ * kLanes;
    }
  }

  void run() const { shared_splits_ > 1 ? run_splits() : run_tiles(); }

 private:
  static constexpr int kTilesForEachThread = 4;

  std::int64_t rows_of(const Sequence& s) const {
    return std::int64_t{s.queries} * p_.group.divisor();
  }

  /// Calls `run(sequence, tile, task)` for `repeats` consecutive tasks of every tile. Tiles differ
  /// in cost, so a thread takes the next task whenever it is free. The last rows of a sequence come
  /// first, because a causal mask leaves them the most keys.
  template <class Run>
  void for_each_tile(int repeats, std::int64_t elements, Run run) const {
    std::int64_t untaken = threads_;
    for_each_task(threads_, elements, [&](std::int64_t task) {
      std::int64_t first_task = 0;
      for (int index = 0; index < p_.num_sequences; ++index) {
        const Sequence s = p_.sequence(index);
        const int height = is_prefill(s) ? prefill_rows_ : kMaxDecodeRows;
        const std::int64_t end = first_task + ceil_div(rows_of(s), height) * p_.kv_heads * repeats;
        for (; task < end; task = __atomic_fetch_add(&untaken, 1, __ATOMIC_RELAXED)) {
          const auto tile = static_cast<int>((end - 1 - task) / repeats);
          const Span rows = span_at(tile / p_.kv_heads * height, height, rows_of(s));
          run(s, QueryTile(p_, s, tile % p_.kv_heads, rows), task);
        }
        first_task = end;
      }
    });
  }

  void run_tiles() const {
    for_each_tile(1, elements_, [&](const Sequence& s, const QueryTile& tile, std::int64_t) {
      if (is_prefill(s)) return with_prefill_kernel(p_, [&]<class Kernel> { Kernel(tile).run(); });
      tile.keys().with_type([&]<class T> { DecodeKernel<T>(tile).run(); });
    });
  }

  /// Makes each split a task, for a call whose few tiles would leave threads idle.
  void run_splits() const {
    Floats* const shared = DecodeWorkspace::of_this_thread().shared;
    const int splits = shared_splits_;
    const auto result_of = [&](const QueryTile& tile, std::int64_t task) {
      return PartialResult(tile, shared + task * result_size_);
    };
    for_each_tile(
        splits, elements_, [&](const Sequence&, const QueryTile& tile, std::int64_t task) {
          tile.keys().with_type([&]<class T> {
            DecodeKernel<T>(tile).run_split(static_cast<int>(task % splits), result_of(tile, task));
          });
        });
    for_each_tile(1, merged_elements_,
                  [&](const Sequence&, const QueryTile& tile, std::int64_t task) {
                    const PartialResult total = result_of(tile, task * splits);
                    for (int split = 1; split < splits; ++split)
                      total.merge(result_of(tile, task * splits + split));
                    total.finish();
                  });
  }

  const Params& p_;
  int threads_, prefill_rows_ = 0, shared_splits_ = 1, result_size_ = 0;
  std::int64_t elements_ = 0, merged_elements_ = 0;
};

}  // namespace

template <>
void attention_cpu<kThisIsa>(const Params& p) {
  Schedule(p).run();
}

}  // namespace spotweld::fmha
