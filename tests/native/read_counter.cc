// Implements read_counter.h. This file is compiled without the sanitizer, so that its own reads do
// not call the hooks. The Makefile passes --wrap to the linker for each function wrapped below.
#include "read_counter.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace {

constexpr std::size_t kLine = 64;

thread_local std::uintptr_t first = 0, end = 0;
thread_local std::vector<std::uint8_t> seen;
thread_local std::vector<std::size_t> lines;
thread_local std::size_t most = 0;

void record_read(const volatile void* address, std::size_t bytes) {
  const auto at = reinterpret_cast<std::uintptr_t>(address);
  if (at < first || at >= end || bytes == 0) return;
  for (std::size_t line = (at - first) / kLine; line <= (at - first + bytes - 1) / kLine; ++line) {
    if (!std::exchange(seen[line], 1)) lines.push_back(line);
  }
}

void end_step() {
  most = std::max(most, lines.size());
  for (const std::size_t line : lines) seen[line] = 0;
  lines.clear();
}

}  // namespace

void watch_reads(const std::byte* memory, std::size_t bytes) {
  seen.resize(bytes / kLine + 1);
  first = reinterpret_cast<std::uintptr_t>(memory);
  end = first + bytes;
}

std::size_t take_most_lines() {
  end_step();
  return std::exchange(most, 0);
}

// Defines the linker's wrapper for `name`, which runs `action` and then calls the real function.
#define WRAP(Result, name, parameters, arguments, action) \
  extern "C" Result __real_##name parameters;             \
  extern "C" Result __wrap_##name parameters {            \
    action;                                               \
    return __real_##name arguments;                       \
  }

WRAP(void, __tsan_read4, (void* at), (at), record_read(at, 4))
WRAP(void, __tsan_read8, (void* at), (at), record_read(at, 8))
WRAP(void*, memcpy, (void* to, const void* at, std::size_t n), (to, at, n), record_read(at, n))
WRAP(long, __tsan_atomic64_load, (const volatile long* at, int order), (at, order),
     record_read(at, 8))
WRAP(void, __tsan_atomic64_store, (volatile long* at, long value, int order), (at, value, order),
     end_step())
