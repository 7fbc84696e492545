// Access to GPU memory, pinned host memory and events, through the CUDA driver.
#pragma once

#include <cstddef>

#include "base/device.h"
#include "gpu/driver.h"

namespace mpijax::gpu {

// A Device whose copies are queued on the CUDA stream of one call. XLA owns the stream. The
// stream's context is current on this thread while the object lives.
class CudaDevice : public Device {
 public:
  explicit CudaDevice(CUstream_st* stream);
  ~CudaDevice() override;

  // Downcasts `device`, which must be a GPU.
  static const CudaDevice& of(const Device& device) {
    return static_cast<const CudaDevice&>(device);
  }

  CUstream_st* const stream;
  CUctx_st* context = nullptr;
  Uuid uuid() const;

  void to_host(void* host, const void* array, std::size_t bytes) const override;
  void from_host(void* array, const void* host, std::size_t bytes) const override;
  void copy(void* to, const void* from, std::size_t bytes) const override;
  void zero(void* array, std::size_t bytes) const override;
  void set_word(void* array, std::uint32_t word) const override;
  void wait() const override;
  void finish_copies() const override;
};

// Returns host memory for staging, which is pinned if `device` is a GPU. The memory is reused, so
// it is valid only until the next call of this function.
std::byte* staging_memory(const Device& device, std::size_t bytes);

// Allocates pinned host memory, which the caller keeps for the life of the process.
std::byte* pinned_memory(std::size_t bytes);

// A CUDA event: a point in a stream that the host can wait for, without waiting for later work. For
// a host device, an Event is always complete.
class Event {
 public:
  explicit Event(const Device& device);
  Event(const Event&) = delete;
  ~Event();
  // Places the event after the work that is now queued on the stream.
  void record();
  void wait() const;
  // Returns whether the stream has reached the event. Any thread may call this, and it never
  // throws.
  bool is_complete() const;

 private:
  CUstream_st* stream_ = nullptr;
  CUctx_st* context_ = nullptr;
  CUevent_st* event_ = nullptr;  // Null for a host device.
};

}  // namespace mpijax::gpu
