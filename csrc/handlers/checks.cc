#include "handlers/checks.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

namespace mpijax::checks {
namespace {

// Arguments come first, since a bound may come from one.
std::vector<Leaf> checked_among(std::span<const Leaf> all) {
  std::vector<Leaf> chosen;
  for (const Operator op : {Operator::kAgreed, Operator::kBoundedCount})
    std::ranges::copy_if(all, std::back_inserter(chosen),
                         [&](auto& l) { return l.kernel->op == op; });
  return chosen;
}

// Each word of an argument was or-ed beside its complement, so a bit that differs is set in both.
std::string disagreement(const std::byte* record, const auto& option) {
  std::uint32_t words[2];
  copy_bytes(words, record, sizeof words);
  if ((words[0] & words[1]) == 0) return {};
  return text("mismatch: the ranks passed different values of ", option("agreed"),
              ". Pass the same on all ranks.");
}

std::string excess(const std::byte* record, const auto& option) {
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

// `option(name)` gives the words for a fault.
std::string fault_in(Operator op, Span merged, const auto& option) {
  for (std::size_t at = 0; at < merged.bytes; at += op == Operator::kAgreed ? 8 : 16) {
    const std::string fault = op == Operator::kAgreed ? disagreement(merged.data + at, option)
                                                      : excess(merged.data + at, option);
    if (!fault.empty()) return fault;
  }
  return {};
}

// A leaf on its way into pinned memory.
struct Pending {
  Pending(const Frame& frame, Operator op, Span merged)
      : arrived(frame.device),
        op(op),
        merged(merged),
        call(frame.call.function.empty() ? frame.call.what : frame.call.function),
        site(frame.call.site) {
    for (const char* name :
         {"agreed", "if_none", "if_above_int32", "if_limit_is_zero", "if_above_limit"})
      options[name] = frame.option<std::string_view>(name);
  }

  gpu::Mark arrived;
  Operator op;
  Span merged;
  std::string call, site;
  std::map<std::string, std::string> options;
};

constexpr std::size_t kPinnedBytes = 64 << 10;

// Never destroyed, since CUDA may be gone by then.
auto& mutex = *new std::mutex;
auto& pending = *new std::deque<Pending>;
auto& refusal = *new std::optional<std::string>;
std::size_t used_bytes = 0;

void check_what_has_arrived() {
  for (; !pending.empty() && pending.front().arrived.is_reached(); pending.pop_front()) {
    Pending& p = pending.front();
    const std::string fault = fault_in(p.op, p.merged, [&](auto name) { return p.options[name]; });
    if (!fault.empty() && !refusal)
      refusal = text(p.call.substr(0, p.call.find(' ')), " at ", p.site, ": ", fault);
  }
  if (pending.empty()) used_bytes = 0;
}

}  // namespace

void now(const Frame& frame, std::span<const Leaf> leaves) {
  for (const Leaf& leaf : checked_among(leaves)) {
    const Buffer copy = allocate(leaf.row_bytes);
    frame.fetch(copy.get(), leaf.out, leaf.row_bytes);
    const std::string fault =
        fault_in(leaf.kernel->op, {copy.get(), leaf.row_bytes},
                 [&](auto name) { return frame.option<std::string_view>(name); });
    if (!fault.empty()) throw RecoverableError(fault);
  }
}

void later(const Frame& frame, std::span<const Leaf> leaves) {
  static std::byte* const pinned = gpu::pinned_memory(kPinnedBytes);
  for (const Leaf& leaf : checked_among(leaves)) {
    if (leaf.row_bytes > kPinnedBytes) {
      now(frame, {&leaf, 1});
      continue;
    }
    std::unique_lock lock(mutex);
    check_what_has_arrived();
    if (used_bytes + leaf.row_bytes > kPinnedBytes) {  // the host is thousands of calls ahead
      lock.unlock();
      frame.device.wait();
      lock.lock();
      check_what_has_arrived();
      if (!pending.empty()) return now(frame, leaves);  // those are on another stream
    }
    const Span merged{pinned + used_bytes, leaf.row_bytes};
    used_bytes += merged.bytes;
    frame.device.to_host(merged.data, leaf.out, merged.bytes);
    pending.emplace_back(frame, leaf.kernel->op, merged).arrived.set();
  }
}

std::optional<std::string> take_deferred_error() {
  const std::lock_guard lock(mutex);
  check_what_has_arrived();
  return std::exchange(refusal, std::nullopt);
}

}  // namespace mpijax::checks
