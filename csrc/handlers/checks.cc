// Implements the checks of merged counts and arguments, both immediate and deferred.
#include "handlers/checks.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

namespace mpijax::checks {
namespace {

// Returns the leaves that need a check. Arguments come before counts, because a count's limit may
// depend on an argument.
std::vector<Leaf> leaves_to_check(std::span<const Leaf> all) {
  std::vector<Leaf> chosen;
  for (const Operator op : {Operator::kAgreed, Operator::kBoundedCount})
    std::ranges::copy_if(all, std::back_inserter(chosen),
                         [&](auto& l) { return l.kernel->op == op; });
  return chosen;
}

// Returns an error message if the ranks passed different arguments, and otherwise an empty string.
// The allreduce has combined each word of the argument, and its complement, with bitwise or. A bit
// that differs between ranks is therefore set in both results.
std::string argument_error(const std::byte* record, const auto& option) {
  std::uint32_t words[2];
  copy_bytes(words, record, sizeof words);
  if ((words[0] & words[1]) == 0) return {};
  return text("mismatch: the ranks passed different values of ", option("agreed"),
              ". Pass the same value on all ranks.");
}

// Returns an error message if a merged count is zero or above its limit, and otherwise an empty
// string. The count replaces "{}" in the message.
std::string count_error(const std::byte* record, const auto& option) {
  std::uint64_t numbers[2];
  copy_bytes(numbers, record, sizeof numbers);
  const auto [count, limit] = numbers;
  if (0 < count && count <= limit) return {};
  std::string message(option(count == 0           ? "if_none"
                             : limit == INT32_MAX ? "if_above_int32"
                             : limit == 0         ? "if_limit_is_zero"
                                                  : "if_above_limit"));
  if (const std::size_t gap = message.find("{}"); gap != std::string::npos)
    message.replace(gap, 2, text(count));
  return message;
}

// Returns the message for the first record in `merged` that fails its check, or an empty string.
// `option(name)` returns the caller's wording.
std::string find_error(Operator op, Span merged, const auto& option) {
  for (std::size_t at = 0; at < merged.bytes; at += op == Operator::kAgreed ? 8 : 16) {
    const std::string error = op == Operator::kAgreed ? argument_error(merged.data + at, option)
                                                      : count_error(merged.data + at, option);
    if (!error.empty()) return error;
  }
  return {};
}

// A deferred check, whose leaf is being copied to pinned memory. It keeps copies of the call's
// text, because the frame is gone when the check runs.
struct PendingCheck {
  PendingCheck(const Frame& frame, Operator op, Span merged)
      : arrived(frame.device),
        op(op),
        merged(merged),
        call(frame.call.function.empty() ? frame.call.what : frame.call.function),
        site(frame.call.site) {
    for (const char* name :
         {"agreed", "if_none", "if_above_int32", "if_limit_is_zero", "if_above_limit"})
      options[name] = frame.option<std::string_view>(name);
  }

  gpu::Event arrived;
  Operator op;
  Span merged;
  std::string call, site;
  std::map<std::string, std::string> options;
};

constexpr std::size_t kPinnedBytes = 64 << 10;

// These objects are never destroyed, because CUDA may be unloaded before static destructors run.
auto& mutex = *new std::mutex;
auto& pending = *new std::deque<PendingCheck>;
auto& deferred_error = *new std::optional<std::string>;
std::size_t used_bytes = 0;

// Runs the pending checks whose copies have finished. The caller must hold the mutex.
void check_what_has_arrived() {
  for (; !pending.empty() && pending.front().arrived.is_complete(); pending.pop_front()) {
    PendingCheck& p = pending.front();
    const std::string error =
        find_error(p.op, p.merged, [&](auto name) { return p.options[name]; });
    if (!error.empty() && !deferred_error)
      deferred_error = text(p.call.substr(0, p.call.find(' ')), " at ", p.site, ": ", error);
  }
  if (pending.empty()) used_bytes = 0;
}

}  // namespace

void check_now(const Frame& frame, std::span<const Leaf> leaves) {
  for (const Leaf& leaf : leaves_to_check(leaves)) {
    const Buffer copy = allocate(leaf.row_bytes);
    frame.fetch(copy.get(), leaf.out, leaf.row_bytes);
    const std::string error =
        find_error(leaf.kernel->op, {copy.get(), leaf.row_bytes},
                   [&](auto name) { return frame.option<std::string_view>(name); });
    if (!error.empty()) throw RecoverableError(error);
  }
}

void check_later(const Frame& frame, std::span<const Leaf> leaves) {
  static std::byte* const pinned = gpu::pinned_memory(kPinnedBytes);
  for (const Leaf& leaf : leaves_to_check(leaves)) {
    if (leaf.row_bytes > kPinnedBytes) {
      check_now(frame, {&leaf, 1});
      continue;
    }
    std::unique_lock lock(mutex);
    check_what_has_arrived();
    // The buffer is full, so the host is thousands of calls ahead of the stream. Wait for the
    // stream.
    if (used_bytes + leaf.row_bytes > kPinnedBytes) {
      lock.unlock();
      frame.device.wait();
      lock.lock();
      check_what_has_arrived();
      // Checks that are still pending belong to another stream.
      if (!pending.empty()) return check_now(frame, leaves);
    }
    const Span merged{pinned + used_bytes, leaf.row_bytes};
    used_bytes += merged.bytes;
    frame.device.to_host(merged.data, leaf.out, merged.bytes);
    pending.emplace_back(frame, leaf.kernel->op, merged).arrived.record();
  }
}

std::optional<std::string> take_deferred_error() {
  const std::lock_guard lock(mutex);
  check_what_has_arrived();
  return std::exchange(deferred_error, std::nullopt);
}

}  // namespace mpijax::checks
