#include "gpu/device.h"

#include "buffer.h"
#include "error.h"

namespace mpijax::gpu {
namespace {

using namespace cuda;

template <class... Args>
void call(const Symbol<Args...>& symbol, std::type_identity_t<Args>... args) {
  const int code = symbol.address(args...);
  if (code == 0) return;
  const char* message = nullptr;
  cuGetErrorString.address(code, &message);
  throw Error(symbol.name, " failed: ", message ? message : text("error ", code));
}

Address address(const void* array) { return reinterpret_cast<Address>(array); }

}  // namespace

bool has_driver() {
  static const bool found = [] {
    void* const library = open_first({"libcuda.so.1"});
#define MPIJAX_FIND(name, ...) name.find_in(library) &&
    return MPIJAX_CUDA_FUNCTIONS(MPIJAX_FIND) true;
#undef MPIJAX_FIND
  }();
  return found;
}

int device_count() {
  int count = 0;
  return has_driver() && cuInit.address(0) == 0 && cuDeviceGetCount.address(&count) == 0 ? count
                                                                                         : 0;
}

Device::Device(CUstream_st* stream) : is_gpu_(true), stream_(stream) {
  if (!has_driver())
    throw Refusal("libcuda.so.1 is missing or older than CUDA 11.4; update the NVIDIA driver");
  CUctx_st* context = nullptr;
  call(cuStreamGetCtx, stream, &context);
  call(cuCtxPushCurrent_v2, context);
}

Device::~Device() {
  CUctx_st* context = nullptr;
  if (is_gpu_) cuCtxPopCurrent_v2.address(&context);
}

Uuid Device::uuid() const {
  int device = 0;
  Uuid uuid;
  call(cuCtxGetDevice, &device);
  call(cuDeviceGetUuid_v2, &uuid, device);
  return uuid;
}

void Device::to_host(void* host, const void* array, std::size_t bytes) const {
  if (!is_gpu_ || bytes == 0) return copy_bytes(host, array, bytes);
  call(cuMemcpyDtoHAsync_v2, host, address(array), bytes, stream_);
}

void Device::from_host(void* array, const void* host, std::size_t bytes) const {
  if (!is_gpu_ || bytes == 0) return copy_bytes(array, host, bytes);
  call(cuMemcpyHtoDAsync_v2, address(array), host, bytes, stream_);
}

void Device::copy(void* to, const void* from, std::size_t bytes) const {
  if (!is_gpu_ || bytes == 0) return copy_bytes(to, from, bytes);
  call(cuMemcpyDtoDAsync_v2, address(to), address(from), bytes, stream_);
}

void Device::zero(void* array, std::size_t bytes) const {
  if (bytes == 0) return;
  if (is_gpu_) return call(cuMemsetD8Async, address(array), 0, bytes, stream_);
  std::memset(array, 0, bytes);
}

void Device::wait() const {
  if (is_gpu_) call(cuStreamSynchronize, stream_);
}

std::byte* Device::staging(std::size_t bytes) const {
  static struct {
    void* data = nullptr;
    std::size_t bytes = 0;
  } kept[2];
  auto& [data, size] = kept[is_gpu_];
  if (size < bytes) {
    size = 0;
    if (!is_gpu_) delete[] static_cast<std::byte*>(data);
    if (is_gpu_ && data) call(cuMemFreeHost, data);
    data = is_gpu_ ? nullptr : new std::byte[bytes];
    if (is_gpu_) call(cuMemHostAlloc, &data, bytes, kPortable);
    size = bytes;
  }
  return static_cast<std::byte*>(data);
}

Device::Mark::Mark(const Device& device) : stream_(device.stream_) {
  if (device.is_gpu_) call(cuEventCreate, &event_, kWithoutTiming);
}

Device::Mark::~Mark() {
  if (event_) cuEventDestroy_v2.address(event_);
}

void Device::Mark::set() {
  if (event_) call(cuEventRecord, event_, stream_);
}

void Device::Mark::wait() const {
  if (event_) call(cuEventSynchronize, event_);
}

}  // namespace mpijax::gpu
