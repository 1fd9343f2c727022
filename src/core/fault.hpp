// How a bad value inside a tensor becomes an error. Such a value is called a fault: an index out of
// range, for example, or a row of logits with no token to draw.
//
// The CPU and GPU back ends share the test that makes a Fault. On the CPU the operator throws it
// directly. On a GPU only the kernel can see the value, so the kernel stays inside its buffers and
// reports to the FaultSink in its parameters. The sink writes to the fault record, which is a
// single Fault in mapped host memory. The record keeps the first fault until the host throws it, at
// the start of a later call or in spotweld::check().
//
// Good input therefore costs no extra launch, copy or synchronization, and a replayed CUDA graph
// reports faults too.
#pragma once

#include <cstdint>

#include "core/common.hpp"

namespace spotweld {

class Check;

/// One bad value. A GPU thread writes all 16 bytes in one store, so two reports cannot mix.
struct alignas(16) Fault {
  /// What was wrong. fault.cpp has the message for each kind.
  enum Kind : std::uint16_t {
    kNone,
    // For these kinds, `value` is the bad index and `bound` is the limit on it.
    kSlot,
    kPosition,
    kPositionId,
    kSequence,
    kPage,
    kSourceRow,
    kExpert,
    kDraftId,
    kOffset,
    kFallingOffset,  ///< Here `bound` is the previous offset, which is larger.
    // For the sampler's kinds, `value` is the number of the bad row.
    kNanLogits,
    kNanProbabilities,
    kNoLogit,
    kNoProbability,
    kTemperature,
    kTopP,
    kMinP,
    kRepetitionPenalty,
    kPresencePenalty,
    kFrequencyPenalty,
    kNanBiasedLogits,
    kNoAllowedLogit,
    kNanDraftProbs,
    // For attention's kinds, `value` is the bad offset or length, and `bound` is the most allowed.
    kQueryOffset,
    kKeyOffset,
    kKeyLength,
    kKeyStart,
    kSeqLen,
    kCacheScale,  ///< Here `value` is the KV head.
  };

  Kind kind = kNone;
  std::uint16_t op = 0;  ///< The operator's number, which FaultSink fills in.
  std::uint32_t bound = 0;
  std::int64_t value = 0;

  /// Tests an index. The result is no fault if the index is from 0 to `count - 1`, or if it marks
  /// padding, as a negative slot, a negative position, expert -1 and draft -1 do.
  SPOTWELD_INLINE static Fault of_index(Kind kind, std::int64_t index, std::int64_t count) {
    const bool is_padding = kind == kSlot || kind == kPosition
                                ? index < 0
                                : (kind == kExpert || kind == kDraftId) && index == -1;
    if (is_padding || (index >= 0 && index < count)) return {};
    return {kind, 0, static_cast<std::uint32_t>(count), index};
  }

  SPOTWELD_INLINE explicit operator bool() const { return kind != kNone; }
};

/// The handle through which the kernels of one call report faults.
class FaultSink {
 public:
  FaultSink() = default;
  /// On a GPU, `record` is Queue::fault_record(). On the CPU it is any Fault that the caller owns.
  FaultSink(const Check& check, Fault* record);

  /// Records `fault`, unless it is kNone or the record already holds one. On a GPU a report reads
  /// host memory, so only one thread of a row should make it. Even the branch around a report is
  /// measurable in a kernel of a microsecond or two, so such kernels leave it to spare warps or
  /// CTAs.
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

/// Throws `fault` as an error of the call that `check` validates. Does nothing if it is kNone.
void raise_fault(const Check& check, const Fault& fault);

/// The host address of the fault record, which all GPUs share. It has a page to itself.
Fault* device_fault_record();

/// If that record holds a fault, clears the record and throws std::invalid_argument.
void raise_device_fault();

}  // namespace spotweld
