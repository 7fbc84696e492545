// An interface for copying arrays that live either on the host or on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/buffer.h"

namespace mpijax {

// Where an array lives. Host code may dereference only kHost memory.
enum class Memory { kHost, kGpu };

// The device that holds the arrays of one call. This base class is the host, where copies finish at
// once. gpu/ derives a class for a CUDA stream.
//
// On a stream, copies are only enqueued, so the host must call wait() before it touches their
// memory. A copy to or from unpinned memory blocks inside CUDA, where the watchdog cannot interrupt
// it, so such a copy must also come after a wait().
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

  // Waits for all enqueued work, including collectives that depend on other ranks. Throws if the
  // watchdog stops the call.
  virtual void wait() const {}
  // Waits for the copies that were enqueued after a wait(). Their memory must stay alive until
  // then.
  virtual void finish_copies() const {}
};

}  // namespace mpijax
