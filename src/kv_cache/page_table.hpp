// A call's Tokens as kernels see them: from a token to the rows of its sequence in a paged tensor.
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

struct Token {
  /// Of its sequence, up to and with it. Zero for padding, and for one that is outside the table.
  std::uint32_t length = 0;
  bool is_lost = false;  ///< It is outside the table.
  Row pages;
};

struct Paging {
  Matrix table;
  Row positions, seq_ids;
  std::int64_t count = 0;
  std::int64_t sequences = 0;
  std::uint32_t capacity = 0;  ///< The positions that a row of the table has room for.
  std::uint32_t page_size = 0;
  std::int64_t pages = 0;  ///< Of the cache.
  FaultSink faults;

  SPOTWELD_INLINE std::int64_t sequence_of(std::int64_t token) const {
    return seq_ids ? seq_ids.index_at(token) : token;
  }

  SPOTWELD_INLINE Token operator[](std::int64_t token) const {
    const std::int64_t position = positions.index_at(token), sequence = sequence_of(token);
    if (position < 0) return {};
    if (position >= capacity || sequence < 0 || sequence >= sequences) return {0, true, {}};
    return {static_cast<std::uint32_t>(position + 1), false, table[sequence]};
  }

  /// The first index on the way to a token's pages that is out of range, if any. It reads them all.
  SPOTWELD_INLINE Fault fault_of(std::int64_t token) const {
    const std::int64_t position = positions.index_at(token), sequence = sequence_of(token);
    if (position < 0) return {};
    Fault fault = Fault::of_index(Fault::kPosition, position, capacity);
    if (!fault) fault = Fault::of_index(Fault::kSequence, sequence, sequences);
    for (std::int64_t column = 0; !fault && column * page_size <= position; ++column) {
      fault = Fault::of_index(Fault::kPage, table[sequence].index_at(column), pages);
    }
    return fault;
  }

  /// For one thread of a kernel that found a token outside the table, or a page outside the cache.
  SPOTWELD_INLINE void report(std::int64_t token) const { faults.report(fault_of(token)); }
};

/// A tensor of [pages, rows of a page, width].
struct PagedRows {
  Rows rows;
  FastDivmod page_rows;
  std::int64_t pages = 0;

  static PagedRows of(const TensorView& tensor) {
    return {unmerged_rows(tensor), FastDivmod(tensor.shape[1]), tensor.shape[0]};
  }

  /// Row number `index` of a token's sequence, which must be within the table. It is absent if its
  /// page is outside the tensor.
  SPOTWELD_INLINE Row find(const Token& token, std::uint32_t index) const {
    const auto [column, place] = page_rows(index);
    const std::int64_t page = token.pages.index_at(column);
    return page < 0 || page >= pages ? Row{} : rows[RowIndex{place, page, 0}];
  }
};

/// Throws unless the tensor has this rank. `form` names its dimensions.
void require_rank(const Argument& argument, const TensorView& tensor, int rank,
                  std::string_view form);

/// Throws unless the tensor is [pages, rows, width], with a row or more in a page.
void require_pages(const Argument& argument, const TensorView& tensor, std::string_view form);

/// Names the tensors of `count` tokens to `check`, as inputs.
void check_tokens(Check& check, const Tokens& tokens, std::int64_t count);

/// Of tokens that page_tokens() has passed.
Paging paging_of(const Tokens& tokens, std::int64_t pages, std::int64_t page_size);

/// For a cache of this size. On the CPU it throws for a token that has a fault.
Paging page_tokens(const Check& check, const Tokens& tokens, std::int64_t pages,
                   std::int64_t page_size);

}  // namespace spotweld::dsa
