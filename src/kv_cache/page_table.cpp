// Validation of the page table and of paged tensors.
#include "kv_cache/page_table.hpp"

#include <limits>
#include <string>

namespace spotweld::dsa {
namespace {

constexpr std::int64_t kMaxPositions = std::numeric_limits<std::int32_t>::max();

}  // namespace

void require_pages(const Argument& argument, const TensorView& tensor, std::string_view form) {
  if (tensor.rank() == 3 && tensor.shape[1] > 0 && tensor.shape[1] <= kMaxPositions) return;
  argument.fail("shape", std::string(form) + ", with pages that are not empty",
                to_string(tensor.shape));
}

void check_tokens(Check& check, const Tokens& tokens, std::int64_t count) {
  const TensorView& table = tokens.block_table;
  const Argument argument = check.input("block_table", table).dtype({DType::kInt32, DType::kInt64});
  argument.rank(2, "[sequences, pages]");
  check.input("positions", tokens.positions).dtype({DType::kInt32, DType::kInt64}).shape({count});
  check.input("seq_ids", tokens.seq_ids).dtype({DType::kInt32, DType::kInt64}).shape({count});
  if (!tokens.seq_ids && table.shape[0] < count) {
    argument.fail("shape",
                  "of a row for each of " + std::to_string(count) + " tokens without seq_ids",
                  to_string(table.shape));
  }
}

PageTable page_table_of(const Tokens& tokens, std::int64_t pages, std::int64_t page_size) {
  const TensorView& table = tokens.block_table;
  return {matrix_of(table),
          first_row(tokens.positions),
          first_row(tokens.seq_ids),
          tokens.positions.shape[0],
          table.shape[0],
          static_cast<std::uint32_t>(table.shape[1] * page_size),
          static_cast<std::uint32_t>(page_size),
          pages,
          {}};
}

PageTable check_page_table(const Check& check, const Tokens& tokens, std::int64_t pages,
                           std::int64_t page_size) {
  const Dims& shape = tokens.block_table.shape;
  if (shape[1] > kMaxPositions / page_size) {
    check.fail("block_table shape", "of fewer than 2^31 positions in a row", to_string(shape));
  }
  const PageTable page_table = page_table_of(tokens, pages, page_size);
  if (tokens.positions.device.is_cpu()) {
    for (std::int64_t t = 0; t < page_table.num_tokens; ++t)
      raise_fault(check, page_table.fault_of(t));
  }
  return page_table;
}

}  // namespace spotweld::dsa
