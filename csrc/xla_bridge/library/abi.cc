// Implements the part of MPItrampoline's ABI that XLA uses, by forwarding to xla_bridge::Backend.
// jaxlib also looks up other names that it never calls, for which write_stubs.py generates stubs.
// This library is loaded only for sharded programs.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>

#include "base/error.h"
#include "xla_bridge/backend.h"

namespace {

using namespace mpijax;
using xla_bridge::Clique;
using Handle = std::uintptr_t;  // A communicator handle is a Clique*, or null for the world.

constexpr int kSuccess = 0, kFailure = 1;
constexpr std::size_t kMaxErrorLength = 512;

xla_bridge::Backend* backend = nullptr;
thread_local std::string last_error;

Clique* clique(Handle comm) { return reinterpret_cast<Clique*>(comm); }

// Encodes a dtype or an operator as a handle. Handles start at one, because the stubs define all
// other constants as zero.
template <class Enum>
constexpr Handle handle_of(Enum value) {
  return static_cast<Handle>(value) + 1;
}

template <class Enum>
Enum from_handle(Handle handle) {
  if (handle == 0)
    throw RecoverableError(
        "does not support a dtype or an operator that XLA used in a collective; upgrade mpijax, or "
        "convert the array to another dtype");
  return static_cast<Enum>(handle - 1);
}

// Runs `work`, and turns an exception into an MPI error code. The message is saved for
// MPIABI_Error_string, and is also printed if it is too long for that function.
template <class Work>
int to_error_code(Work work) {
  try {
    if (!backend) throw RecoverableError("has not been started; call mpijax.init() first");
    work();
    return kSuccess;
  } catch (const std::exception& error) {
    last_error = text("mpijax ", error.what());
    if (last_error.size() >= kMaxErrorLength) say(error.what());
    return kFailure;
  }
}

int collect(Handle comm, Kind kind, const void* in, void* out, int count, Handle type, Handle op) {
  return to_error_code([&] {
    backend->collect(clique(comm), kind, in, out, count, from_handle<Element>(type),
                     from_handle<Operator>(op));
  });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Python calls this function to connect the library to the backend in the extension.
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

// mpijax initialises and finalizes the real MPI itself, and allows calls from any thread.
int MPIABI_Init_thread(int*, char***, int required, int* provided) {
  *provided = required;
  return to_error_code([] { backend->start(); });
}
int MPIABI_Finalize() { return kSuccess; }
int MPIABI_Is_thread_main(int* flag) {
  *flag = 1;
  return kSuccess;
}

int MPIABI_Error_string(int, char* message, int* length) {
  *length = static_cast<int>(last_error.copy(message, kMaxErrorLength - 1));
  message[*length] = '\0';
  return kSuccess;
}

// XLA ignores the return codes of these four functions, so they never fail. The first collective on
// an unknown clique reports the error instead.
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

// XLA passes the same count for every rank.
int MPIABI_Reduce_scatter(const void* in, void* out, const int* counts, Handle type, Handle op,
                          Handle comm) {
  return collect(comm, Kind::kReduceScatter, in, out, counts[0], type, op);
}

// XLA passes the counts of the remaining functions in bytes.
int MPIABI_Sendrecv(const void* in, int bytes, Handle, int dest, int, void* out, int, Handle,
                    int source, int, Handle comm, void*) {
  return to_error_code([&] { backend->shift(clique(comm), in, dest, out, source, bytes); });
}

int MPIABI_Irecv(void* out, int bytes, Handle, int source, int, Handle comm, Handle*) {
  return to_error_code([&] { backend->post(clique(comm), false, out, bytes, source); });
}

int MPIABI_Isend(const void* in, int bytes, Handle, int dest, int, Handle comm, Handle*) {
  return to_error_code([&] { backend->post(clique(comm), true, in, bytes, dest); });
}

int MPIABI_Wait(Handle*, void*) {
  return to_error_code([] { backend->wait(); });
}

// The generated stub of every other function calls this function.
int mpijax_unsupported(const char* name) {
  return to_error_code([&] {
    throw RecoverableError("does not implement ", name,
                           ", which this jaxlib calls; upgrade mpijax");
  });
}

}  // extern "C"
#pragma GCC visibility pop
