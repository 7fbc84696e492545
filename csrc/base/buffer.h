// Helpers for allocating, copying and describing raw host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <span>

#include "base/error.h"
#include "platform/system.h"

namespace mpijax {

// An owned, uninitialised array of bytes.
using Buffer = std::unique_ptr<std::byte[]>;

// Allocates an uninitialised buffer. Throws Error if there is not enough memory.
inline Buffer allocate(std::size_t bytes) {
  Buffer buffer(new (std::nothrow) std::byte[bytes]);
  if (!buffer)
    throw Error("there is no memory for a buffer of ", bytes,
                " bytes; free some memory, or communicate smaller arrays");
  // Ask for huge pages for a large buffer. Such a buffer is freshly mapped, and with normal pages
  // its page faults would take longer than filling it.
  if (bytes >= 16 << 20) platform::prefer_huge_pages(buffer.get(), bytes);
  return buffer;
}

// Copies like memcpy, but also accepts the null pointers of empty arrays.
inline void copy_bytes(void* to, const void* from, std::size_t bytes) {
  if (bytes != 0) std::memcpy(to, from, bytes);
}

constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step * step;
}

// A contiguous range of bytes. A Span does not own its memory.
struct Span {
  std::byte* data;
  std::size_t bytes;
};

inline std::size_t total_bytes(std::span<const Span> spans) {
  std::size_t total = 0;
  for (const Span& span : spans) total += span.bytes;
  return total;
}

// Copies consecutive bytes from `packed` into each span in order. `copy` has the signature of
// copy_bytes.
template <class Copy>
void unpack(const std::byte* packed, std::span<const Span> spans, const Copy& copy) {
  for (const Span& span : spans) {
    copy(span.data, packed, span.bytes);
    packed += span.bytes;
  }
}

}  // namespace mpijax
