// The part of MPItrampoline's ABI that XLA uses. The build defines all its other names, which
// jaxlib looks up and never calls. This library is loaded only for sharded programs.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>

#include "base/error.h"
#include "xla_bridge/backend.h"

namespace {

using namespace mpijax;
using xla_bridge::Clique;
using Handle = std::uintptr_t;  // a communicator is a Clique*, and null for the world

constexpr int kSuccess = 0, kFailure = 1;
constexpr std::size_t kLongestError = 512;

xla_bridge::Backend* backend = nullptr;
thread_local std::string last_error;

Clique* clique(Handle comm) { return reinterpret_cast<Clique*>(comm); }

// Zero is what the names that we do not define stand for.
template <class Enum>
constexpr Handle handle_of(Enum value) {
  return static_cast<Handle>(value) + 1;
}

template <class Enum>
Enum from_handle(Handle handle) {
  if (handle == 0) throw RecoverableError("XLA sent a dtype or an operator that is new to mpijax");
  return static_cast<Enum>(handle - 1);
}

template <class Work>
int attempt(Work work) {
  try {
    if (!backend) throw RecoverableError("has not been started; call mpijax.init() first");
    work();
    return kSuccess;
  } catch (const std::exception& error) {
    last_error = text("mpijax ", error.what());
    if (last_error.size() >= kLongestError) say(error.what());
    return kFailure;
  }
}

int collect(Handle comm, Kind kind, const void* in, void* out, int count, Handle type, Handle op) {
  return attempt([&] {
    backend->collect(clique(comm), kind, in, out, count, from_handle<Element>(type),
                     from_handle<Operator>(op));
  });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void mpijax_connect(xla_bridge::Backend* given) { backend = given; }

int mpiwrapper_version_major = 2, mpiwrapper_version_minor = 10, mpiwrapper_version_patch = 0;
int mpiabi_version_major = 2, mpiabi_version_minor = 10, mpiabi_version_patch = 0;
void mpiwrapper_export_fortran_constants_() {}

// clang-format off
Handle MPIABI_INT8_T = handle_of(Element::kInt8), MPIABI_UINT8_T = handle_of(Element::kUint8),
       MPIABI_INT16_T = handle_of(Element::kInt16), MPIABI_UINT16_T = handle_of(Element::kUint16),
       MPIABI_INT32_T = handle_of(Element::kInt32), MPIABI_UINT32_T = handle_of(Element::kUint32),
       MPIABI_INT64_T = handle_of(Element::kInt64), MPIABI_UINT64_T = handle_of(Element::kUint64),
       MPIABI_FLOAT = handle_of(Element::kFloat32), MPIABI_DOUBLE = handle_of(Element::kFloat64),
       MPIABI_C_COMPLEX = handle_of(Element::kComplex64),
       MPIABI_C_DOUBLE_COMPLEX = handle_of(Element::kComplex128),
       MPIABI_BYTE = handle_of(Element::kUint8);
Handle MPIABI_SUM = handle_of(Operator::kSum), MPIABI_PROD = handle_of(Operator::kProd),
       MPIABI_MAX = handle_of(Operator::kMax), MPIABI_MIN = handle_of(Operator::kMin);
// clang-format on

// MPI's life is mpijax's to manage, and any thread may call.
int MPIABI_Init_thread(int*, char***, int required, int* provided) {
  *provided = required;
  return attempt([] { backend->start(); });
}
int MPIABI_Finalize() { return kSuccess; }
int MPIABI_Is_thread_main(int* flag) {
  *flag = 1;
  return kSuccess;
}

int MPIABI_Error_string(int, char* message, int* length) {
  *length = static_cast<int>(last_error.copy(message, kLongestError - 1));
  message[*length] = '\0';
  return kSuccess;
}

// XLA ignores the results of these four.
int MPIABI_Comm_split(Handle, int, int key, Handle* comm) {
  *comm = backend ? reinterpret_cast<Handle>(backend->split(key)) : 0;
  return kSuccess;
}
int MPIABI_Comm_free(Handle*) { return kSuccess; }
int MPIABI_Comm_rank(Handle comm, int* rank) {
  *rank = backend ? backend->rank(clique(comm)) : 0;
  return kSuccess;
}
int MPIABI_Comm_size(Handle comm, int* size) {
  *size = backend ? backend->size(clique(comm)) : 1;
  return kSuccess;
}

int MPIABI_Allreduce(const void* in, void* out, int count, Handle type, Handle op, Handle comm) {
  return collect(comm, Kind::kAllreduce, in, out, count, type, op);
}

int MPIABI_Allgather(const void* in, int count, Handle type, void* out, int, Handle, Handle comm) {
  return collect(comm, Kind::kAllgather, in, out, count, type, MPIABI_SUM);
}

// XLA's counts are all equal.
int MPIABI_Reduce_scatter(const void* in, void* out, const int* counts, Handle type, Handle op,
                          Handle comm) {
  return collect(comm, Kind::kReduceScatter, in, out, counts[0], type, op);
}

// The rest count bytes.
int MPIABI_Sendrecv(const void* in, int bytes, Handle, int dest, int, void* out, int, Handle,
                    int source, int, Handle comm, void*) {
  return attempt([&] { backend->shift(clique(comm), in, dest, out, source, bytes); });
}

int MPIABI_Irecv(void* out, int bytes, Handle, int source, int, Handle comm, Handle*) {
  return attempt([&] { backend->post(clique(comm), false, out, bytes, source); });
}

int MPIABI_Isend(const void* in, int bytes, Handle, int dest, int, Handle comm, Handle*) {
  return attempt([&] { backend->post(clique(comm), true, in, bytes, dest); });
}

int MPIABI_Wait(Handle*, void*) {
  return attempt([] { backend->wait(); });
}

// What the build makes of every other function.
int mpijax_unsupported(const char* name) {
  return attempt(
      [&] { throw RecoverableError("lacks ", name, ", which this jaxlib calls; upgrade mpijax"); });
}

}  // extern "C"
#pragma GCC visibility pop
