// Loads the CUDA driver, and implements CudaDevice, pinned memory and events with it.
#include "gpu/cuda_device.h"

#include <utility>

#include "base/buffer.h"
#include "base/error.h"
#include "gpu/transports.h"
#include "journal/journal.h"
#include "journal/wait.h"

namespace mpijax::gpu {
namespace {

using namespace cuda;

void check(int code, const char* function) {
  if (code == 0) return;
  const char* message = nullptr;
  cuGetErrorString.address(code, &message);
  throw Error(function, " failed: ", message ? message : text("error ", code));
}

template <class... Args>
void call(const Symbol<Args...>& symbol, std::type_identity_t<Args>... args) {
  check(symbol.address(args...), symbol.name);
}

template <class Handle>
bool is_ready(const Symbol<Handle>& query, Handle handle) {
  const int code = query.address(handle);
  if (code != kNotReady) check(code, query.name);
  return code == 0;
}

// Polls until `is_ready()`, and then throws if NCCL has failed. Polling keeps MPI progressing and
// lets the watchdog stop the call. The timeout does not apply, because the rank's own kernels may
// take any time; the watchdog times NCCL's work on the stream separately.
template <class IsReady>
void wait_on_stream(IsReady is_ready) {
  const struct Untimed {
    Untimed() { journal::state.awaits_stream = true; }
    ~Untimed() { ++journal::state.waits, journal::state.awaits_stream = false; }
  } untimed;
  for (Wait wait(Wait::kForMemory); !is_ready();) wait.pause();
  if (const auto failure = take_nccl_failure()) throw Error(*failure);
}

Address address(const void* array) { return reinterpret_cast<Address>(array); }

}  // namespace

bool has_driver() {
  static const bool found = [] {
    void* const library = dlopen("libcuda.so.1", RTLD_NOW);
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
    throw RecoverableError(
        "libcuda.so.1 is missing or older than CUDA 11.4; update the NVIDIA driver");
  call(cuStreamGetCtx, stream, &context);
  call(cuCtxPushCurrent_v2, context);
}

CudaDevice::~CudaDevice() { cuCtxPopCurrent_v2.address(&context); }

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

void CudaDevice::set_word(void* array, std::uint32_t word) const {
  call(cuMemsetD32Async, address(array), word, 1, stream);
}

void CudaDevice::wait() const {
  wait_on_stream([&] { return is_ready(cuStreamQuery, stream); });
}

void CudaDevice::finish_copies() const { call(cuStreamSynchronize, stream); }

std::byte* pinned_memory(std::size_t bytes) {
  void* data = nullptr;
  call(cuMemHostAlloc, &data, bytes, kPortable);
  return static_cast<std::byte*>(data);
}

std::byte* staging_memory(const Device& device, std::size_t bytes) {
  static struct {
    void* data = nullptr;
    std::size_t bytes = 0;
  } kept[2];
  const bool pinned = device.is_gpu();
  auto& [data, size] = kept[pinned];
  if (size >= bytes) return static_cast<std::byte*>(data);
  // Free the old memory first, so that both blocks need not fit at once. Forget it before anything
  // can throw, so that the next call does not free it again.
  size = 0;
  void* const old = std::exchange(data, nullptr);
  if (!pinned) delete[] static_cast<std::byte*>(old);
  if (pinned && old) call(cuMemFreeHost, old);
  try {
    data = pinned ? pinned_memory(bytes) : allocate(bytes).release();
  } catch (const Error& error) {
    throw Error("cannot allocate ", bytes, " bytes of host memory for staging (", error.what(),
                "); lower MPIJAX_STAGING_BYTES");
  }
  size = bytes;
  return static_cast<std::byte*>(data);
}

Event::Event(const Device& device) {
  if (!device.is_gpu()) return;
  stream_ = CudaDevice::of(device).stream;
  context_ = CudaDevice::of(device).context;
  call(cuEventCreate, &event_, kWithoutTiming);
}

Event::~Event() {
  if (event_) cuEventDestroy_v2.address(event_);
}

void Event::record() {
  if (event_) call(cuEventRecord, event_, stream_);
}

void Event::wait() const {
  if (event_) wait_on_stream([&] { return is_ready(cuEventQuery, event_); });
}

bool Event::is_complete() const {
  if (!event_) return true;
  // If the context has been destroyed, its work is gone too.
  if (cuCtxPushCurrent_v2.address(context_) != 0) return true;
  const int code = cuEventQuery.address(event_);
  CUctx_st* popped = nullptr;
  cuCtxPopCurrent_v2.address(&popped);
  return code != kNotReady;  // A device error counts as complete; XLA reports the error.
}

}  // namespace mpijax::gpu
