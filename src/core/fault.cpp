// The host side of fault reporting: the messages, and the record that GPU kernels write to.
#include "core/fault.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdio>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/check.hpp"

namespace spotweld {
namespace {

static_assert(offsetof(Fault, op) == 2 && offsetof(Fault, bound) == 4 && sizeof(Fault) == 16,
              "FaultSink::report packs the members in this order");

/// The parts of a fault's error message.
struct FaultText {
  std::string_view argument;
  std::string expected, actual;
};

FaultText describe(const Fault& fault) {
  const std::string value = std::to_string(fault.value), bound = std::to_string(fault.bound);
  const std::string below = "below " + bound, in_range = "at least 0 and " + below;
  const std::string in_row = " in row " + value, up_to = "from 0 to " + bound;
  const std::string rising = "in order, starting at 0 and at most " + bound;
  switch (fault.kind) {
    case Fault::kSlot: return {"slots", below, value};
    case Fault::kPosition: return {"positions", below, value};
    case Fault::kPositionId: return {"position_ids", in_range, value};
    case Fault::kSequence: return {"seq_ids", in_range, value};
    case Fault::kPage: return {"block_table", in_range, value};
    case Fault::kSourceRow: return {"indices", in_range, value};
    case Fault::kExpert: return {"expert_ids", "at least -1 and " + below, value};
    case Fault::kDraftId: return {"draft_ids", "at least -1 and " + below, value};
    case Fault::kOffset: return {"offsets", up_to, value};
    case Fault::kFallingOffset: return {"offsets", "in order", value + " after " + bound};
    case Fault::kNanLogits: return {"logits", "free of NaN", "one" + in_row};
    case Fault::kNanProbabilities: return {"probs", "free of NaN", "one" + in_row};
    case Fault::kNoLogit: return {"logits", "above -inf for some token", "none" + in_row};
    case Fault::kNoProbability: return {"probs", "above 0 for some token", "none" + in_row};
    case Fault::kTemperature: return {"temperature", "at least 0", "one that is not" + in_row};
    case Fault::kTopP: return {"top_p", "from 0 to 1", "one that is not" + in_row};
    case Fault::kMinP: return {"min_p", "from 0 to 1", "one that is not" + in_row};
    case Fault::kRepetitionPenalty:
      return {"repetition_penalty", "finite and above 0", "one that is not" + in_row};
    case Fault::kPresencePenalty: return {"presence_penalty", "finite", "one that is not" + in_row};
    case Fault::kFrequencyPenalty:
      return {"frequency_penalty", "finite", "one that is not" + in_row};
    case Fault::kNanBiasedLogits: return {"logits + logit_bias", "free of NaN", "one" + in_row};
    case Fault::kNoAllowedLogit:
      return {"logits", "above -inf for some token that token_mask and logit_bias allow",
              "none" + in_row};
    case Fault::kNanDraftProbs: return {"draft_probs", "free of NaN", "one" + in_row};
    case Fault::kQueryOffset: return {"cu_seqlens_q", rising, value};
    case Fault::kKeyOffset: return {"cu_seqlens_k", rising, value};
    case Fault::kKeyLength: return {"key_lengths", up_to, value};
    case Fault::kKeyStart: return {"key_starts", up_to, value};
    case Fault::kSeqLen: return {"seq_lens", up_to, value};
    case Fault::kCacheScale:
      return {"k_scale and v_scale", "positive and finite", "one that is not for head " + value};
    case Fault::kNone: break;
  }
  return {"a fault", "of a known kind", std::to_string(fault.kind)};
}

/// Assigns a number to each operator name, because a Fault has no room for the name itself.
class OperatorNames {
 public:
  std::uint16_t number_of(std::string_view name) {
    for (std::uint16_t number = 0;; ++number) {
      if (number == count_.load(std::memory_order_acquire)) add(number, name);
      if ((*this)[number] == name) return number;
    }
  }

  std::string_view operator[](std::uint16_t number) const {
    const Name& name = names_.at(number);
    return {name.text.data(), name.size};
  }

 private:
  /// A fixed array has no destructor, so names stay readable while static objects are destroyed.
  struct Name {
    std::array<char, 64> text;
    std::size_t size;
  };

  /// Gives `number` to `name`, unless another thread has just taken that number.
  void add(std::uint16_t number, std::string_view name) {
    const std::lock_guard lock(mutex_);
    if (count_ != number) return;
    Name& added = names_.at(number);
    added.size = name.copy(added.text.data(), added.text.size());
    ++count_;
  }

  std::array<Name, 128> names_ = {};
  std::atomic<std::uint16_t> count_ = 0;
  std::mutex mutex_;
};

constinit OperatorNames operator_names;

/// The record that GPU kernels write to. It is null until a launch first needs it.
constinit std::atomic<Fault*> device_record = nullptr;

/// Clears the record and returns the message of the fault that it held, or "" if it held none.
std::string take_device_fault(Fault& record) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (std::atomic_ref(record.kind).load() == Fault::kNone) return {};
  const Fault fault = record;
  // Kernels treat the record as free once its first 8 bytes are all zero.
  std::atomic_ref(*reinterpret_cast<std::uint64_t*>(&record)).store(0);
  const auto [argument, expected, actual] = describe(fault);
  return error_message(operator_names[fault.op], argument, expected, actual) +
         ", in an earlier call on the GPU";
}

/// Allocates the record's page. A fault in a program's last calls has no later call to throw it, so
/// the destructor prints any fault that is still recorded at exit.
class RecordPage {
 public:
  /// The mapping is MAP_SHARED so that fork() does not make it copy-on-write. The parent would
  /// otherwise move to a new page while the GPUs kept writing to the old one.
  RecordPage() {
    void* page =
        mmap(nullptr, sizeof(Fault), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) throw std::bad_alloc();
    device_record = new (page) Fault();
  }
  RecordPage(const RecordPage&) = delete;
  RecordPage& operator=(const RecordPage&) = delete;

  ~RecordPage() {
    if (getpid() != owner_) return;
    const std::string message = take_device_fault(*device_record);
    if (!message.empty()) std::fprintf(stderr, "spotweld: %s\n", message.c_str());
  }

 private:
  pid_t owner_ = getpid();
};

}  // namespace

FaultSink::FaultSink(const Check& check, Fault* record)
    : record_(record), op_(operator_names.number_of(check.outermost_op())) {}

void raise_fault(const Check& check, const Fault& fault) {
  if (!fault) return;
  const auto [argument, expected, actual] = describe(fault);
  check.fail(argument, expected, actual);
}

Fault* device_fault_record() {
  static const RecordPage kPage;
  return device_record;
}

void raise_device_fault() {
  Fault* record = device_record.load(std::memory_order_acquire);
  if (record == nullptr || std::atomic_ref(record->kind).load() == Fault::kNone) return;
  if (const std::string message = take_device_fault(*record); !message.empty()) {
    throw std::invalid_argument(message);
  }
}

}  // namespace spotweld
