#pragma once

#include <cstddef>

#include "base/device.h"
#include "gpu/driver.h"

namespace mpijax::gpu {

// Arrays behind a CUDA stream, whose context is current while this lives.
class CudaDevice : public Device {
 public:
  explicit CudaDevice(CUstream_st* stream);
  ~CudaDevice() override;

  // For a device that is a GPU.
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

// Memory for copies, pinned for a GPU. It is kept, and is valid until the next request.
std::byte* staging_memory(const Device& device, std::size_t bytes);

// The same, for other uses. It is never freed.
std::byte* pinned_memory(std::size_t bytes);

// A point in a stream that the host can wait for, without waiting for what follows it.
class Mark {
 public:
  explicit Mark(const Device& device);
  Mark(const Mark&) = delete;
  ~Mark();
  void set();
  void wait() const;
  // On any thread. It never throws.
  bool is_reached() const;

 private:
  CUstream_st* stream_ = nullptr;
  CUctx_st* context_ = nullptr;
  CUevent_st* event_ = nullptr;  // null on the host
};

}  // namespace mpijax::gpu
