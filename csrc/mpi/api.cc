// Finds the MPI library's functions at run time, and implements small collective helpers on top of
// them.
#include "mpi/api.h"

#include <dlfcn.h>

#include <utility>

#include "base/error.h"
#include "journal/wait.h"

namespace mpijax::mpi {

namespace {

int (*query_cuda_support)() = nullptr;

// Makes MPI advance its outstanding messages.
void progress() {
  // Probe for a tag that no call uses, because a probe that finds a message returns at once without
  // making progress.
  int found = 0;
  Status status;
  Iprobe(constants.any_source, constants.tag_ub, constants.world, &found, &status);
}

}  // namespace

bool may_be_cuda_aware() { return !query_cuda_support || query_cuda_support() == 1; }

int Status::source() const { return words[constants.status_source]; }
int Status::tag() const { return words[constants.status_tag]; }

void check(int code, const char* function) {
  if (code == 0) return;
  char message[1024] = {};
  int length = 0;
  Error_string.unchecked(code, message, &length);
  throw Error(function, " failed: ", message);
}

void check_creation(int code, const char* function) {
  try {
    check(code, function);
  } catch (const Error& error) {
    throw Error(error.what(), "\n", kCommunicatorAdvice);
  }
}

Handle handle(std::int64_t value) {
  const auto bits = static_cast<std::uint64_t>(value);
  return {constants.wide_handles ? bits : bits & 0xffffffff};
}

void bind(const std::string& library, const std::map<std::string, std::int64_t>& values) {
  void* const module = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  const auto look_up = [&](const char* name) {
    // Search the global symbols first, so that a preloaded MPI profiler intercepts these calls.
    void* const address = dlsym(RTLD_DEFAULT, name);
    return address || !module ? address : dlsym(module, name);
  };
  query_cuda_support = reinterpret_cast<int (*)()>(look_up("MPIX_Query_cuda_support"));
  const auto find = [&](const char* name) {
    void* const address = look_up(name);
    if (!address) throw Error("the MPI library lacks ", name, "; mpijax needs MPI 3.0 or newer");
    return address;
  };
#define MPIJAX_FIND(function, ...) function.address = find(function.name);
  MPIJAX_MPI_FUNCTIONS(MPIJAX_FIND)
#undef MPIJAX_FIND

  const auto integer = [&](const char* name) { return static_cast<int>(values.at(name)); };
  const auto object = [&](const char* name) { return handle(values.at(name)); };
  constants.wide_handles = values.at("handle_bytes") == 8;
  constants.thread_multiple = values.at("thread_multiple");
  constants.overruns_buffers = values.at("is_open_mpi");
  // MPICH 4.0 crashes in an in-place MPI_Reduce of more than 2 KiB to a root other than rank 0.
  // Vendors' libraries derive from MPICH, so distrust its whole family unless it has MPI 4.1.
  int version = 0, subversion = 0;
  Get_version(&version, &subversion);
  constants.reduces_in_place =
      constants.wide_handles || std::pair(version, subversion) >= std::pair(4, 1);
  constants.in_place = reinterpret_cast<void*>(values.at("IN_PLACE"));
  constants.any_source = integer("ANY_SOURCE");
  constants.any_tag = integer("ANY_TAG");
  constants.proc_null = integer("PROC_NULL");
  constants.undefined = integer("UNDEFINED");
  constants.err_truncate = integer("ERR_TRUNCATE");
  constants.tag_ub = integer("tag_ub");
  constants.status_source = integer("status_source");
  constants.status_tag = integer("status_tag");
  constants.world = object("COMM_WORLD");
  constants.byte = object("BYTE");
  constants.int64 = object("INT64_T");
  constants.float32 = object("FLOAT");
  constants.float64 = object("DOUBLE");
  constants.sum = object("SUM");
  constants.prod = object("PROD");
  constants.max = object("MAX");
  Wait::keep_moving = progress;
}

void maximise(Handle comm, std::span<std::int64_t> values) {
  Allreduce(constants.in_place, values.data(), static_cast<int>(values.size()), constants.int64,
            constants.max, comm);
}

bool all_agree(Handle comm, bool vote) {
  std::int64_t against[] = {!vote};
  maximise(comm, against);
  return against[0] == 0;
}

Handle create_subset(Handle parent, std::span<const int> members, int tag) {
  Handle everyone, chosen, comm;
  Comm_group(parent, &everyone);
  Group_incl(everyone, static_cast<int>(members.size()), members.data(), &chosen);
  const int code = Comm_create_group.unchecked(parent, chosen, tag, &comm);
  Group_free(&chosen);
  Group_free(&everyone);
  check_creation(code, Comm_create_group.name);
  return comm;
}

}  // namespace mpijax::mpi
