// A test double of libcuda.so.1 that needs no GPU. It also replaces XLA's GPU back end: CPU
// handlers move a call's arrays to the fake device, and run mpijax's CUDA handler on them.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "device.h"
#include "xla/ffi/api/ffi.h"

namespace {

constexpr std::size_t kArena = std::size_t{1} << 30;

// The file behind the device's memory. It is mapped twice: as `arena` and as `shadows`.
const int memory = [] {
  const int file = memfd_create("device", MFD_CLOEXEC);
  return ftruncate(file, kArena) == 0 ? file : -1;
}();

char* reserve(int protection) {
  return static_cast<char*>(mmap(nullptr, kArena, protection, MAP_SHARED, memory, 0));
}

char* const arena = reserve(PROT_NONE);
char* const shadows = reserve(PROT_READ | PROT_WRITE);

using fake::knob;
constexpr int kOutOfMemory = 2, kDeinitialized = 4, kNotReady = 600;

auto& stream = *new std::deque<std::function<bool()>>;
std::atomic<std::size_t> queued = 0, finished = 0;
thread_local int contexts = 0;
thread_local bool is_in_handler = false;
auto& pinned = *new std::map<char*, std::size_t>;

// Runs the stream until `count` items have finished or an item is not ready, and returns whether
// `count` was reached.
bool try_until(std::size_t count) {
  for (; finished < count && stream.front()(); ++finished) stream.pop_front();
  return finished >= count;
}

// Blocks until `count` items have finished. Like the real driver's blocking waits, this does not
// poll MPI or anything else.
void run_until(std::size_t count) {
  while (!try_until(count)) usleep(50);
}

bool is_pinned(const void* pointer) {
  return std::ranges::any_of(pinned, [&](const auto& block) {
    return block.first <= pointer && pointer < block.first + block.second;
  });
}

// Checks an address that was passed as a device address, and returns its shadow.
void* device(unsigned long long address) {
  if (contexts == 0) fake::fail("no context is current");
  if (!fake::on_device(reinterpret_cast<void*>(address)))
    fake::fail("a host pointer was given as a device's");
  return fake::shadow(reinterpret_cast<void*>(address));
}

int copy_later(void* to, const void* from, std::size_t bytes) {
  fake::enqueue([=] { return std::memcpy(to, from, bytes), true; });
  return 0;
}

// Queues a copy to or from `host`. As in CUDA, a copy with pageable memory blocks until the stream
// has reached it.
int copy_with_host(void* to, const void* from, std::size_t bytes, const void* host) {
  copy_later(to, from, bytes);
  if (!is_pinned(host)) run_until(queued);
  return 0;
}

XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = &stream;
  return nullptr;
}

// Runs a CUDA handler for a CPU custom call: uploads the operands, calls the handler with the fake
// stream, drains the stream, and downloads the results.
XLA_FFI_Error* call_on_device(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* original) {
  if (original->extension_start && original->extension_start->type == XLA_FFI_Extension_Metadata)
    return handler(original);

  std::size_t used = 0;
  // Maps host to device buffers, so that a result that aliases an operand still does.
  std::map<void*, char*> placed;
  std::deque<XLA_FFI_Buffer> buffers;
  std::vector<std::function<void()>> downloads;
  const auto move = [&](void** list, std::int64_t count, bool are_operands) {
    std::vector<void*> moved;
    for (std::int64_t i = 0; i < count; ++i) {
      XLA_FFI_Buffer& buffer = buffers.emplace_back(*static_cast<XLA_FFI_Buffer*>(list[i]));
      moved.push_back(&buffer);
      const std::size_t bytes = xla::ffi::AnyBuffer(&buffer).size_bytes();
      void* const host = std::exchange(buffer.data, nullptr);
      if (bytes == 0) continue;
      const auto [entry, is_new] = placed.try_emplace(host, arena + used);
      void* const shadow = fake::shadow(buffer.data = entry->second);
      if (is_new && (used += (bytes + 255) / 256 * 256) > kArena) fake::fail("the device is full");
      if (is_new) std::memset(shadow, 0xab, bytes);
      // Leave the upload queued on the stream, as the kernel that produces a real operand would be.
      if (are_operands) copy_later(shadow, host, bytes);
      if (!are_operands) downloads.push_back([=] { std::memcpy(host, shadow, bytes); });
    }
    return moved;
  };
  // Simulate earlier kernels of this rank, which keep the stream busy for "own work" milliseconds.
  const auto begun = std::chrono::steady_clock::now();
  const std::chrono::milliseconds earlier_kernels(knob("own work").exchange(0));
  fake::enqueue([=] { return std::chrono::steady_clock::now() - begun >= earlier_kernels; });
  mprotect(arena, kArena, knob("unified") ? PROT_READ | PROT_WRITE : PROT_NONE);
  std::vector<void*> args = move(original->args.args, original->args.size, true);
  std::vector<void*> results = move(original->rets.rets, original->rets.size, false);

  XLA_FFI_Api api = *original->api;
  api.XLA_FFI_Stream_Get = get_stream;
  XLA_FFI_CallFrame frame = *original;
  frame.api = &api;
  frame.args.args = args.data();
  frame.rets.rets = results.data();
  is_in_handler = true;
  XLA_FFI_Error* const error = handler(&frame);
  is_in_handler = false;
  if (contexts != 0) fake::fail("a context was left current");
  // The knob "run ahead" lets the host go on while this call is stuck on the stream, as a real host
  // does. The results of the call are then undefined.
  if (knob("run ahead").exchange(0)) {
    try_until(queued);
  } else {
    run_until(queued);
  }
  for (const auto& download : downloads) download();
  return error;
}

std::vector<XLA_FFI_Handler*> wrapped;

// Returns a separate function for each wrapped handler, because XLA registers plain function
// pointers.
template <std::size_t... kIndex>
constexpr auto trampolines(std::index_sequence<kIndex...>) {
  return std::array<XLA_FFI_Handler*, sizeof...(kIndex)>{
      [](XLA_FFI_CallFrame* frame) { return call_on_device(wrapped[kIndex], frame); }...};
}

}  // namespace

namespace fake {

bool on_device(const void* pointer) { return pointer >= arena && pointer < arena + kArena; }

void* shadow(const void* pointer) {
  return on_device(pointer) ? shadows + (static_cast<const char*>(pointer) - arena)
                            : const_cast<void*>(pointer);
}

std::atomic<long>& knob(const char* name) {
  static auto& knobs = *new std::map<std::string, std::atomic<long>>;
  static auto& mutex = *new std::mutex;
  const std::lock_guard lock(mutex);
  return knobs[name];
}

void enqueue(std::function<bool()> work) {
  stream.push_back(std::move(work));
  ++queued;
}

bool stream_is_idle() { return finished == queued; }

void fail(const char* why) {
  std::fprintf(stderr, "fake device: %s\n", why);
  std::abort();
}

}  // namespace fake

extern "C" {

// Returns a CPU handler that runs the given CUDA handler on the fake device.
void* fake_wrap(XLA_FFI_Handler* handler) {
  wrapped.push_back(handler);
  return reinterpret_cast<void*>(
      trampolines(std::make_index_sequence<32>()).at(wrapped.size() - 1));
}

void* fake_knob(const char* name) { return &knob(name); }

using Address = unsigned long long;

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char** text) { return *text = "a fake error", 0; }
int cuDeviceGetCount(int* count) { return *count = static_cast<int>(knob("gpus")), 0; }
int cuDeviceGetUuid_v2(char* uuid, int index) { return std::memset(uuid, index, 16), 0; }
int cuCtxGetDevice(int* index) { return *index = static_cast<int>(knob("gpu")), 0; }
int cuCtxPushCurrent_v2(void*) {
  return knob("context is gone") ? kDeinitialized : (++contexts, 0);
}
int cuCtxPopCurrent_v2(void**) { return --contexts, 0; }
int cuStreamGetCtx(void*, void** context) { return *context = &stream, 0; }
int cuEventCreate(std::size_t** event, unsigned) { return *event = new std::size_t(0), 0; }
int cuEventDestroy_v2(std::size_t* event) { return delete event, 0; }
int cuEventRecord(std::size_t* event, void*) { return *event = queued, 0; }

int cuMemFreeHost(void* data) {
  if (!pinned.erase(static_cast<char*>(data))) fake::fail("pinned memory was freed twice");
  return std::free(data), 0;
}

int cuMemHostAlloc(void** data, std::size_t bytes, unsigned) {
  if (knob("cannot pin")) return kOutOfMemory;
  knob("pinned") += static_cast<long>(bytes);
  pinned[static_cast<char*>(*data = std::calloc(bytes, 1))] = bytes;
  return 0;
}

int cuStreamSynchronize(void*) {
  ++knob("waits");
  return run_until(queued), 0;
}

int cuStreamQuery(void*) {
  ++knob("waits");
  return knob("skip stream waits") || try_until(queued) ? 0 : kNotReady;
}

// Runs the stream only when a handler queries the same event twice in a row, which means that the
// handler is waiting. A single query, or a query from the watchdog, makes no progress.
int cuEventQuery(std::size_t* event) {
  thread_local std::pair<std::size_t*, std::size_t> last;
  const std::pair look{event, *event};
  if (knob("hold events")) return kNotReady;
  if (knob("skip event waits") || finished >= *event) return 0;
  if (!is_in_handler || std::exchange(last, look) != look) return kNotReady;
  ++knob("waits");
  return try_until(*event) ? 0 : kNotReady;
}

int cuMemcpyDtoHAsync_v2(void* to, Address from, std::size_t bytes, void*) {
  knob("bytes to the host") += static_cast<long>(bytes);
  return copy_with_host(to, device(from), bytes, to);
}
int cuMemcpyHtoDAsync_v2(Address to, const void* from, std::size_t bytes, void*) {
  return copy_with_host(device(to), from, bytes, from);
}
int cuMemcpyDtoDAsync_v2(Address to, Address from, std::size_t bytes, void*) {
  return copy_later(device(to), device(from), bytes);
}

int cuMemsetD8Async(Address to, unsigned char value, std::size_t bytes, void*) {
  fake::enqueue([=, data = device(to)] { return std::memset(data, value, bytes), true; });
  return 0;
}

int cuMemsetD32Async(Address to, unsigned word, std::size_t count, void*) {
  fake::enqueue([=, data = static_cast<unsigned*>(device(to))] {
    return std::fill_n(data, count, word), true;
  });
  return 0;
}
}
