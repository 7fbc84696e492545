// Keeps the recent calls in a ring buffer that is written without allocating.
#include "journal/journal.h"

#include <algorithm>
#include <mutex>

#include "base/buffer.h"
#include "base/error.h"
#include "base/spin_lock.h"
#include "journal/names.h"

namespace mpijax::journal {
namespace {

// A copy of a string, truncated to kCapacity characters. The journal needs a copy because the
// compiled program that owns the string may be freed before the record is read.
template <std::size_t kCapacity>
struct TruncatedText {
  void assign(std::string_view whole) {
    size = whole.size();
    copy_bytes(start, whole.data(), std::min(size, kCapacity));
  }
  std::string str() const {
    return std::string(start, std::min(size, kCapacity)) + (size > kCapacity ? "..." : "");
  }

  std::size_t size;
  char start[kCapacity];
};

struct Record {
  std::int64_t comm_id;
  std::uint64_t signature;
  TruncatedText<160> what;
  TruncatedText<64> site;
  std::string call() const { return text(what.str(), " at ", site.str()); }
};

constexpr std::uint64_t kRingSize = 8;

SpinLock mutex;
Record ring[kRingSize];
// This string is never destroyed, because the watchdog thread runs until the process ends.
auto& stop_reason = *new std::string;

}  // namespace

Activity::Activity(std::int64_t comm_id, const Call& call) {
  const std::lock_guard lock(mutex);
  if (state.busy.load(std::memory_order_acquire)) {
    throw RecoverableError(
        "another thread is in a call to mpijax, and the order of concurrent calls is undefined; "
        "communicate from one thread at a time");
  }
  const std::uint64_t serial = state.serial.load(std::memory_order_relaxed) + 1;
  Record& record = ring[serial % kRingSize];
  record.comm_id = comm_id;
  record.signature = call.signature;
  record.what.assign(call.what);
  record.site.assign(call.site);
  await(kAllRanks);
  state.bytes.store(0, std::memory_order_relaxed);
  state.on_gpu.store(false, std::memory_order_relaxed);
  state.serial.store(serial, std::memory_order_relaxed);
  state.busy.store(true, std::memory_order_release);
}

Entry current() {
  const std::lock_guard lock(mutex);
  const Record& record = ring[state.serial % kRingSize];
  return {record.comm_id, record.signature, record.call()};
}

std::string recent() {
  const std::lock_guard lock(mutex);
  const std::uint64_t last = state.serial;
  std::string lines;
  for (std::uint64_t serial = last - std::min(last, kRingSize) + 1; serial <= last; ++serial) {
    const Record& record = ring[serial % kRingSize];
    lines += text("\n  ", serial, ": ", record.call());
    if (record.comm_id > 0) lines += text(", on ", name_communicator(record.comm_id));
  }
  return lines;
}

void stop(std::uint64_t serial, std::string reason) {
  const std::lock_guard lock(mutex);
  stop_reason = std::move(reason);
  state.stopped = serial;
}

void throw_if_stopped() {
  if (!state.busy || state.stopped != state.serial) return;
  const std::lock_guard lock(mutex);
  throw Error(stop_reason);
}

}  // namespace mpijax::journal
