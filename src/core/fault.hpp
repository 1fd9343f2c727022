// Bad values inside tensors, which on a GPU only a kernel can see: an index out of range, or a row
// with no token to draw.
//
// The kernel stays inside its buffers, and writes a Fault to a record in mapped host memory. The
// record keeps the first one until the host raises it, at the start of a later call or in check().
// Good input therefore costs no launch, copy or synchronization, and a replayed graph reports too.
#pragma once

#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

class Check;

/// It fits one store, so the faults of two threads cannot mix.
struct alignas(16) Fault {
  /// fault.cpp has the message of each.
  enum Kind : std::uint16_t {
    kNone,
    // `value` is an index.
    kSlot,
    kPosition,
    kPositionId,
    kSequence,
    kPage,
    kSourceRow,
    kExpert,
    kOffset,
    kFallingOffset,  ///< `bound` is the offset before it.
    // `value` is the number of a sampler's row.
    kNanLogits,
    kNanProbabilities,
    kNoLogit,
    kNoProbability,
    kTemperature,
    kTopP,
    kMinP,
  };

  Kind kind = kNone;
  std::uint16_t op = 0;  ///< FaultSink fills it in.
  std::uint32_t bound = 0;
  std::int64_t value = 0;

  /// None if the index is from 0 to `count - 1`, or is padding: a negative slot or position, or
  /// expert -1.
  SPOTWELD_INLINE static Fault of_index(Kind kind, std::int64_t index, std::int64_t count) {
    const bool is_padding =
        kind == kSlot || kind == kPosition ? index < 0 : kind == kExpert && index == -1;
    if (is_padding || (index >= 0 && index < count)) return {};
    return {kind, 0, static_cast<std::uint32_t>(count), index};
  }

  SPOTWELD_INLINE explicit operator bool() const { return kind != kNone; }
};

/// Where the kernels of one call report.
class FaultSink {
 public:
  FaultSink() = default;
  /// `record` is Queue::fault_record() on a GPU, and any Fault of the caller's on the CPU.
  FaultSink(const Check& check, Fault* record);

  /// Does nothing if there is no fault, or if the record has one already. On a GPU a report reads
  /// host memory, so leave it to one thread of a row.
  SPOTWELD_INLINE void report(Fault fault) const {
    if (__builtin_expect(!fault, 1)) return;
#ifdef __CUDA_ARCH__
    auto* words = reinterpret_cast<ulonglong2*>(record_);
    if (__ldcv(&words->x) != 0) return;
    const std::uint64_t head =
        fault.kind | std::uint64_t{op_} << 16 | std::uint64_t{fault.bound} << 32;
    __stwt(words, ulonglong2{head, static_cast<std::uint64_t>(fault.value)});
#else
    Fault::Kind none = Fault::kNone;
    if (__atomic_compare_exchange(&record_->kind, &none, &fault.kind, false, __ATOMIC_RELAXED,
                                  __ATOMIC_RELAXED)) {
      record_->op = op_, record_->bound = fault.bound, record_->value = fault.value;
    }
#endif
  }

 private:
  Fault* record_ = nullptr;
  std::uint16_t op_ = 0;
};

/// Throws it, as an error of the call that `check` belongs to. Does nothing if there is no fault.
void raise_fault(const Check& check, const Fault& fault);

/// The record that all GPUs share. It has a page of host memory to itself.
Fault* device_fault_record();

/// Throws std::invalid_argument for the fault in that record, if it has one, and clears it.
void raise_device_fault();

}  // namespace spotweld
