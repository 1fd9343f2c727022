// The page table of a paged cache, as kernels use it.
//
// A paged tensor is [pages, rows per page, width], and the pages of a sequence may be anywhere in
// it. The page table (`block_table` in the API) has a row of page ids for each sequence. Its
// contents are in device memory, where the host cannot validate them, so every lookup checks its
// bounds.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/check.hpp"
#include "core/fast_divmod.hpp"
#include "core/fault.hpp"
#include "core/matrix.hpp"
#include "gpu/runtime/queue.hpp"
#include "simd/isa.hpp"
#include "spotweld/dsa_block.hpp"

namespace spotweld::dsa {

/// One token of a call, located in the page table.
struct Token {
  /// The token's position plus one, which is how many tokens it can see. The length is zero for
  /// padding and for a token that is out of range.
  std::uint32_t length = 0;
  bool out_of_range = false;  ///< Its position or its sequence is outside the page table.
  Row page_ids;               ///< Its sequence's row of the page table.
};

/// The page table, with the position and the sequence of each token of a call.
struct PageTable {
  Matrix block_table;
  Row positions, seq_ids;
  std::int64_t num_tokens = 0;
  std::int64_t num_sequences = 0;
  std::uint32_t capacity = 0;  ///< The positions that one row of the table can address.
  std::uint32_t page_size = 0;
  std::int64_t num_pages = 0;  ///< The pages in the cache.
  FaultSink faults;

  SPOTWELD_INLINE std::int64_t sequence_of(std::int64_t t) const {
    return seq_ids ? seq_ids.index_at(t) : t;
  }

  SPOTWELD_INLINE Token token(std::int64_t t) const {
    const std::int64_t position = positions.index_at(t), sequence = sequence_of(t);
    if (position < 0) return {};
    if (position >= capacity || sequence < 0 || sequence >= num_sequences) return {0, true, {}};
    return {static_cast<std::uint32_t>(position + 1), false, block_table[sequence]};
  }

  /// Returns the first of a token's position, sequence and page ids that is out of range, if any.
  /// This reads every page id up to the token's, so kernels call it only to describe an error.
  SPOTWELD_INLINE Fault fault_of(std::int64_t t) const {
    const std::int64_t position = positions.index_at(t), sequence = sequence_of(t);
    if (position < 0) return {};
    Fault fault = Fault::of_index(Fault::kPosition, position, capacity);
    if (!fault) fault = Fault::of_index(Fault::kSequence, sequence, num_sequences);
    for (std::int64_t logical_page = 0; !fault && logical_page * page_size <= position;
         ++logical_page) {
      fault =
          Fault::of_index(Fault::kPage, block_table[sequence].index_at(logical_page), num_pages);
    }
    return fault;
  }

  /// Reports a token that a kernel found to be out of range. One thread is enough.
  SPOTWELD_INLINE void report_fault(std::int64_t t) const { faults.report(fault_of(t)); }
};

/// A paged tensor, [pages, rows per page, width].
struct PagedRows {
  Rows rows;
  FastDivmod rows_per_page;
  std::int64_t num_pages = 0;

  static PagedRows of(const TensorView& tensor) {
    return {unmerged_rows(tensor), FastDivmod(tensor.shape[1]), tensor.shape[0]};
  }

  /// Returns row `index` of a token's sequence, or an absent Row if its page id is outside the
  /// tensor. The page table must have a column for that row.
  SPOTWELD_INLINE Row find(const Token& token, std::uint32_t index) const {
    const auto [logical_page, offset] = rows_per_page(index);
    const std::int64_t page = token.page_ids.index_at(logical_page);
    return page < 0 || page >= num_pages ? Row{} : rows[RowIndex{offset, page, 0}];
  }
};

/// Throws unless the tensor is [pages, rows per page, width] with at least one row per page.
void require_pages(const Argument& argument, const TensorView& tensor, std::string_view form);

/// Checks the shapes and dtypes of `tokens` for a call of `count` tokens, and registers them with
/// `check` as inputs.
void check_tokens(Check& check, const Tokens& tokens, std::int64_t count);

/// Builds the PageTable of tokens that check_page_table() has already accepted.
PageTable page_table_of(const Tokens& tokens, std::int64_t pages, std::int64_t page_size);

/// Validates the tokens against a cache of this size, and builds their PageTable. On the CPU the
/// indices can be read here, so one that is out of range throws at once.
PageTable check_page_table(const Check& check, const Tokens& tokens, std::int64_t pages,
                           std::int64_t page_size);

}  // namespace spotweld::dsa
