#include "gpu/cuda_device.h"

#include "base/buffer.h"
#include "base/error.h"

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

CudaDevice::CudaDevice(CUstream_st* stream) : Device(Memory::kGpu), stream(stream) {
  if (!has_driver())
    throw Refusal("libcuda.so.1 is missing or older than CUDA 11.4; update the NVIDIA driver");
  CUctx_st* context = nullptr;
  call(cuStreamGetCtx, stream, &context);
  call(cuCtxPushCurrent_v2, context);
}

CudaDevice::~CudaDevice() {
  CUctx_st* context = nullptr;
  cuCtxPopCurrent_v2.address(&context);
}

Uuid CudaDevice::uuid() const {
  int device = 0;
  Uuid uuid;
  call(cuCtxGetDevice, &device);
  call(cuDeviceGetUuid_v2, &uuid, device);
  return uuid;
}

void CudaDevice::to_host(void* host, const void* array, std::size_t bytes) const {
  if (bytes != 0) call(cuMemcpyDtoHAsync_v2, host, address(array), bytes, stream);
}

void CudaDevice::from_host(void* array, const void* host, std::size_t bytes) const {
  if (bytes != 0) call(cuMemcpyHtoDAsync_v2, address(array), host, bytes, stream);
}

void CudaDevice::copy(void* to, const void* from, std::size_t bytes) const {
  if (bytes != 0) call(cuMemcpyDtoDAsync_v2, address(to), address(from), bytes, stream);
}

void CudaDevice::zero(void* array, std::size_t bytes) const {
  if (bytes != 0) call(cuMemsetD8Async, address(array), 0, bytes, stream);
}

void CudaDevice::wait() const { call(cuStreamSynchronize, stream); }

std::byte* staging_memory(const Device& device, std::size_t bytes) {
  static struct {
    void* data = nullptr;
    std::size_t bytes = 0;
  } kept[2];
  const bool pinned = device.is_gpu();
  auto& [data, size] = kept[pinned];
  if (size < bytes) {
    size = 0;
    if (!pinned) delete[] static_cast<std::byte*>(data);
    if (pinned && data) call(cuMemFreeHost, data);
    data = pinned ? nullptr : new std::byte[bytes];
    if (pinned) call(cuMemHostAlloc, &data, bytes, kPortable);
    size = bytes;
  }
  return static_cast<std::byte*>(data);
}

Mark::Mark(const Device& device) {
  if (!device.is_gpu()) return;
  stream_ = CudaDevice::of(device).stream;
  call(cuEventCreate, &event_, kWithoutTiming);
}

Mark::~Mark() {
  if (event_) cuEventDestroy_v2.address(event_);
}

void Mark::set() {
  if (event_) call(cuEventRecord, event_, stream_);
}

void Mark::wait() const {
  if (event_) call(cuEventSynchronize, event_);
}

}  // namespace mpijax::gpu
