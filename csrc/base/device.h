#pragma once

#include <cstddef>
#include <cstdint>

#include "base/buffer.h"

namespace mpijax {

enum class Memory { kHost, kGpu };  // our own code may touch only the first

// Where the arrays of one call live. This is the host; gpu/ derives a CUDA stream from it, on which
// copies are only queued, so the host must not touch their memory before a wait. A copy with
// memory that is not pinned blocks where nothing can stop it, so it must come after one too.
class Device {
 public:
  explicit Device(Memory memory = Memory::kHost) : memory(memory) {}
  Device(const Device&) = delete;
  virtual ~Device() = default;

  const Memory memory;
  bool is_gpu() const { return memory == Memory::kGpu; }

  virtual void to_host(void* host, const void* array, std::size_t bytes) const {
    copy_bytes(host, array, bytes);
  }
  virtual void from_host(void* array, const void* host, std::size_t bytes) const {
    copy_bytes(array, host, bytes);
  }
  virtual void copy(void* to, const void* from, std::size_t bytes) const {
    copy_bytes(to, from, bytes);
  }
  virtual void zero(void* array, std::size_t bytes) const {
    if (bytes != 0) std::memset(array, 0, bytes);
  }
  virtual void set_word(void* array, std::uint32_t word) const { copy_bytes(array, &word, 4); }

  // For all that is queued, other ranks' parts included. It throws if the call is given up.
  virtual void wait() const {}
  // For copies that were queued after a `wait`, whose memory must not go while they run.
  virtual void finish_copies() const {}
};

}  // namespace mpijax
