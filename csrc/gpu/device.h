// Where the arrays of one call live: in host memory, or behind a CUDA stream.
#pragma once

#include <cstddef>
#include <memory>

#include "gpu/driver.h"

namespace mpijax::gpu {

// On a stream, copies are only queued. The host must not touch their memory before a wait.
class Device {
 public:
  Device() = default;                    // the host
  explicit Device(CUstream_st* stream);  // makes the stream's context current while it lives
  Device(const Device&) = delete;
  ~Device();

  bool is_gpu() const { return is_gpu_; }
  CUstream_st* stream() const { return stream_; }
  Uuid uuid() const;

  void to_host(void* host, const void* array, std::size_t bytes) const;
  void from_host(void* array, const void* host, std::size_t bytes) const;
  void copy(void* to, const void* from, std::size_t bytes) const;
  void zero(void* array, std::size_t bytes) const;
  void wait() const;

  // Memory for copies, pinned for a GPU. It is kept, and is valid until the next request.
  std::byte* staging(std::size_t bytes) const;

  // A point in the stream that the host can wait for, without waiting for what follows it.
  class Mark {
   public:
    explicit Mark(const Device& device);
    Mark(const Mark&) = delete;
    ~Mark();
    void set();
    void wait() const;

   private:
    CUstream_st* stream_;
    CUevent_st* event_ = nullptr;
  };

 private:
  bool is_gpu_ = false;
  CUstream_st* stream_ = nullptr;
};

}  // namespace mpijax::gpu
