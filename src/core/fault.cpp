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

struct Complaint {
  std::string_view argument;
  std::string expected, actual;
};

Complaint complaint_about(const Fault& fault) {
  const std::string value = std::to_string(fault.value), bound = std::to_string(fault.bound);
  const std::string below = "below " + bound, in_range = "at least 0 and " + below;
  const std::string in_row = " in row " + value;
  switch (fault.kind) {
    case Fault::kSlot: return {"slots", below, value};
    case Fault::kPosition: return {"positions", below, value};
    case Fault::kPositionId: return {"position_ids", in_range, value};
    case Fault::kSequence: return {"seq_ids", in_range, value};
    case Fault::kPage: return {"block_table", in_range, value};
    case Fault::kSourceRow: return {"indices", in_range, value};
    case Fault::kExpert: return {"expert_ids", "at least -1 and " + below, value};
    case Fault::kOffset: return {"offsets", "from 0 to " + bound, value};
    case Fault::kFallingOffset: return {"offsets", "in order", value + " after " + bound};
    case Fault::kNanLogits: return {"logits", "free of NaN", "one" + in_row};
    case Fault::kNanProbabilities: return {"probs", "free of NaN", "one" + in_row};
    case Fault::kNoLogit: return {"logits", "above -inf for some token", "none" + in_row};
    case Fault::kNoProbability: return {"probs", "above 0 for some token", "none" + in_row};
    case Fault::kTemperature: return {"temperature", "at least 0", "one that is not" + in_row};
    case Fault::kTopP: return {"top_p", "from 0 to 1", "one that is not" + in_row};
    case Fault::kMinP: return {"min_p", "from 0 to 1", "one that is not" + in_row};
    case Fault::kNone: break;
  }
  return {"a fault", "of a known kind", std::to_string(fault.kind)};
}

/// Gives each operator that may fault a number, as its name would not fit the record.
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
  /// Not a std::string, so that it outlives every static object.
  struct Name {
    std::array<char, 64> text;
    std::size_t size;
  };

  /// Unless another thread has just taken the number.
  void add(std::uint16_t number, std::string_view name) {
    const std::lock_guard lock(adding_);
    if (count_ != number) return;
    Name& added = names_.at(number);
    added.size = name.copy(added.text.data(), added.text.size());
    ++count_;
  }

  std::array<Name, 128> names_ = {};
  std::atomic<std::uint16_t> count_ = 0;
  std::mutex adding_;
};

constinit OperatorNames operator_names;

/// Null until a kernel may report.
constinit std::atomic<Fault*> device_record = nullptr;

/// The message of the fault in the GPUs' record, which it clears, or "" if there is none.
std::string take_device_fault(Fault& record) {
  static std::mutex taking;
  const std::lock_guard lock(taking);
  if (std::atomic_ref(record.kind).load() == Fault::kNone) return {};
  const Fault fault = record;
  // A kernel takes the record as free once the first 8 bytes are all zero.
  std::atomic_ref(*reinterpret_cast<std::uint64_t*>(&record)).store(0);
  const auto [argument, expected, actual] = complaint_about(fault);
  return error_message(operator_names[fault.op], argument, expected, actual) +
         ", in an earlier call on the GPU";
}

/// A fault of a program's last calls has no later call to raise it, so one that is in the record at
/// exit is printed.
class RecordPage {
 public:
  /// It is shared memory because fork() must not move it: the GPUs would keep the old page.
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
    : record_(record), op_(operator_names.number_of(check.users_op())) {}

void raise_fault(const Check& check, const Fault& fault) {
  if (!fault) return;
  const auto [argument, expected, actual] = complaint_about(fault);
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
