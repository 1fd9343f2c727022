// Attention on the CPU, one query and head at a time.
#include "attention/attention_params.hpp"

namespace spotweld::fmha {

template <>
void attention_cpu<simd::Isa::SPOTWELD_ISA>(const Params& p) {
  const auto at = [](const Row& row, int i) {
    return row.dtype == DType::kFloat8E4M3 ? decode_e4m3(row.as<std::uint8_t>()[i * row.step])
                                           : value_at(row, i);
  };
  for (int index = 0; index < p.num_sequences; ++index) {
    const Sequence s = p.sequence(index);
    for (int query = 0; query < s.queries; ++query) {
      for (int head = 0; head < p.heads(); ++head) {
        const RowIndex row{head, s.first_query + query, index};
        const auto kv_head = static_cast<int>(p.group(head).quotient);
        const ScoreScale scale = p.score_scale(kv_head);
        const auto [begin, end] = p.visible(s, query, query);
        float q[kMaxHeadDim], acc[kMaxHeadDim] = {};
        for (int i = 0; i < p.qk_dim; ++i) q[i] = at(p.q[row], i);
        RowStats stats;
        for (int key = begin; key < end; ++key) {
          RowIndex where{kv_head, s.first_key + key, index};
          if (p.block_table) {
            const auto [page, place] = p.kv.page_size(key);
            where = {kv_head, place, p.block_table[index].index_at(page)};
          }
          const Row k = p.kv.k[where], v = p.kv.v[where];
          float score = 0;
          for (int i = 0; i < p.qk_dim; ++i) score += q[i] * at(k, i);
          if (p.softcap != 0) score = tanhf(score * scale.before_tanh);
          score *= scale.log2;
          const float max = fmaxf(stats.max, score);
          const float old = exp2f(stats.max - max), weight = exp2f(score - max);
          stats = {max, stats.sum * old + weight};
          for (int i = 0; i < p.v_dim; ++i) acc[i] = acc[i] * old + weight * at(v, i);
        }
        const float factor = p.finish_row(row, stats, true);
        for (int i = 0; i < p.v_dim; ++i)
          set_value(p.out[row], i, factor == 0 ? 0 : acc[i] * factor);
      }
    }
  }
}

}  // namespace spotweld::fmha
