#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <span>

#include "base/error.h"

namespace mpijax {

// Owned bytes, not initialised.
using Buffer = std::unique_ptr<std::byte[]>;

inline Buffer allocate(std::size_t bytes) {
  Buffer buffer(new (std::nothrow) std::byte[bytes]);
  if (!buffer) throw Error("there is no memory for a buffer of ", bytes, " bytes");
  // Such a buffer is fresh from the kernel, and its page faults would take longer than filling it.
  if (constexpr std::size_t kHugePage = 2 << 20; bytes >= 8 * kHugePage) {
    const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(buffer.get()) % kHugePage;
    madvise(buffer.get() + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return buffer;
}

// memcpy, but defined for the null pointers of empty arrays.
inline void copy_bytes(void* to, const void* from, std::size_t bytes) {
  if (bytes != 0) std::memcpy(to, from, bytes);
}

constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step * step;
}

struct Span {
  std::byte* data;
  std::size_t bytes;
};

inline std::size_t total_bytes(std::span<const Span> spans) {
  std::size_t total = 0;
  for (const Span& span : spans) total += span.bytes;
  return total;
}

// Fills the spans from bytes that lie end to end, with a function like copy_bytes.
template <class Copy>
void unpack(const std::byte* packed, std::span<const Span> spans, const Copy& copy) {
  for (const Span& span : spans) {
    copy(span.data, packed, span.bytes);
    packed += span.bytes;
  }
}

}  // namespace mpijax
