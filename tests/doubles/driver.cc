// A libcuda.so.1 without a GPU, and a stand-in for XLA's GPU back end: CPU handlers that move a
// call's arrays to the fake device and run mpijax's CUDA handler on them.
#include <sys/mman.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "device.h"
#include "xla/ffi/api/ffi.h"

namespace {

constexpr std::size_t kArena = std::size_t{1} << 30;

char* reserve(int protection) {
  return static_cast<char*>(
      mmap(nullptr, kArena, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

char* const arena = reserve(PROT_NONE);
char* const shadows = reserve(PROT_READ | PROT_WRITE);

std::deque<std::function<void()>> stream;
std::size_t queued = 0, finished = 0;
int contexts = 0;
std::map<std::string, long> knobs;

void run_until(std::size_t count) {
  for (; finished < count; ++finished) {
    stream.front()();
    stream.pop_front();
  }
}

void* device(unsigned long long address) {
  if (contexts == 0) fake::fail("no context is current");
  if (!fake::on_device(reinterpret_cast<void*>(address)))
    fake::fail("a host pointer was given as a device's");
  return fake::shadow(reinterpret_cast<void*>(address));
}

int copy_later(void* to, const void* from, std::size_t bytes) {
  fake::enqueue([=] { std::memcpy(to, from, bytes); });
  return 0;
}

XLA_FFI_Error* give_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = &stream;
  return nullptr;
}

XLA_FFI_Error* call_on_device(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* original) {
  if (original->extension_start && original->extension_start->type == XLA_FFI_Extension_Metadata)
    return handler(original);

  std::size_t used = 0;
  std::map<void*, char*> placed;  // an aliased result stays aliased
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
      // Like the kernel that produces it, an operand's upload is still on the stream.
      if (are_operands) copy_later(shadow, host, bytes);
      if (!are_operands) downloads.push_back([=] { std::memcpy(host, shadow, bytes); });
    }
    return moved;
  };
  std::vector<void*> args = move(original->args.args, original->args.size, true);
  std::vector<void*> results = move(original->rets.rets, original->rets.size, false);

  XLA_FFI_Api api = *original->api;
  api.XLA_FFI_Stream_Get = give_stream;
  XLA_FFI_CallFrame frame = *original;
  frame.api = &api;
  frame.args.args = args.data();
  frame.rets.rets = results.data();
  XLA_FFI_Error* const error = handler(&frame);
  if (contexts != 0) fake::fail("a context was left current");
  run_until(queued);
  for (const auto& download : downloads) download();
  return error;
}

std::vector<XLA_FFI_Handler*> wrapped;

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

void enqueue(std::function<void()> work) {
  stream.push_back(std::move(work));
  ++queued;
}

bool stream_is_idle() { return stream.empty(); }

void fail(const char* why) {
  std::fprintf(stderr, "fake device: %s\n", why);
  std::abort();
}

}  // namespace fake

extern "C" {

void* fake_wrap(XLA_FFI_Handler* handler) {
  wrapped.push_back(handler);
  return reinterpret_cast<void*>(
      trampolines(std::make_index_sequence<32>()).at(wrapped.size() - 1));
}

// The tests' settings and counters.
long* fake_knob(const char* name) { return &knobs[name]; }

using Address = unsigned long long;

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char** text) { return *text = "a fake error", 0; }
int cuDeviceGetCount(int* count) { return *count = static_cast<int>(knobs["gpus"]), 0; }
int cuDeviceGetUuid_v2(char* uuid, int index) { return std::memset(uuid, index, 16), 0; }
int cuCtxGetDevice(int* index) { return *index = static_cast<int>(knobs["gpu"]), 0; }
int cuCtxPushCurrent_v2(void*) { return ++contexts, 0; }
int cuCtxPopCurrent_v2(void**) { return --contexts, 0; }
int cuStreamGetCtx(void*, void** context) { return *context = &contexts, 0; }
int cuEventCreate(std::size_t** event, unsigned) { return *event = new std::size_t(0), 0; }
int cuEventDestroy_v2(std::size_t* event) { return delete event, 0; }
int cuEventRecord(std::size_t* event, void*) { return *event = queued, 0; }
int cuMemFreeHost(void* data) { return std::free(data), 0; }

int cuMemHostAlloc(void** data, std::size_t bytes, unsigned) {
  knobs["pinned"] += static_cast<long>(bytes);
  *data = std::calloc(bytes, 1);
  return 0;
}

int cuStreamSynchronize(void*) {
  ++knobs["waits"];
  if (!knobs["skip stream waits"]) run_until(queued);
  return 0;
}

int cuEventSynchronize(std::size_t* event) {
  ++knobs["waits"];
  if (!knobs["skip event waits"]) run_until(*event);
  return 0;
}

int cuMemcpyDtoHAsync_v2(void* to, Address from, std::size_t bytes, void*) {
  return copy_later(to, device(from), bytes);
}
int cuMemcpyHtoDAsync_v2(Address to, const void* from, std::size_t bytes, void*) {
  return copy_later(device(to), from, bytes);
}
int cuMemcpyDtoDAsync_v2(Address to, Address from, std::size_t bytes, void*) {
  return copy_later(device(to), device(from), bytes);
}

int cuMemsetD8Async(Address to, unsigned char value, std::size_t bytes, void*) {
  fake::enqueue([=, data = device(to)] { std::memset(data, value, bytes); });
  return 0;
}
}
