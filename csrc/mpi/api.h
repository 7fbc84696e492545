// Calls MPI without including mpi.h, so that one build works with both MPICH and Open MPI. When
// mpijax starts, bind() looks up the functions in the MPI library that mpi4py has loaded, and
// receives the values of MPI's constants from Python.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <type_traits>

#include "base/group.h"

namespace mpijax::mpi {

// Storage that is large enough for the MPI_Status of any supported MPI library.
struct Status {
  alignas(8) std::int32_t words[16] = {};
  int source() const;
  int tag() const;
};

// The constants and properties of the loaded MPI library.
struct Constants {
  bool wide_handles;      // Handles are pointers rather than ints.
  bool thread_multiple;   // MPI provides MPI_THREAD_MULTIPLE.
  bool overruns_buffers;  // MPI may write past a receive buffer; see Transfer::post_receive.
  bool reduces_in_place;  // MPI_Reduce accepts MPI_IN_PLACE at every root, not only at rank 0.
  void* in_place;
  int any_source, any_tag, proc_null, undefined, tag_ub, err_truncate;
  int status_source, status_tag;  // The indices of MPI_SOURCE and MPI_TAG in Status::words.
  Handle world, byte, int64, float32, float64, sum, prod, max;
};
inline Constants constants;

// Throws an Error with MPI's message, unless `code` is MPI_SUCCESS.
void check(int code, const char* function);
// Like check, for a function that creates a communicator. The message adds kCommunicatorAdvice.
void check_creation(int code, const char* function);
inline constexpr char kCommunicatorAdvice[] =
    "MPI may have run out of communicators; MPICH has about 2,000. Call free() on each Comm and "
    "Grid that is no longer needed, or create it in a `with` block. If recover() has been called "
    "after many failures, restart the job, since each failure may use up a communicator.";

// An MPI function that is looked up at run time. Handle arguments are converted to the library's
// own handle type. operator() throws Error on failure, and unchecked() returns MPI's error code.
template <class... Args>
struct Function {
  const char* name;
  void* address = nullptr;

  int unchecked(Args... args) const {
    return constants.wide_handles ? call<void*>(args...) : call<int>(args...);
  }
  void operator()(Args... args) const {
    if (const int code = unchecked(args...)) check(code, name);
  }

 private:
  template <class Native, class Arg>
  static auto pass(Arg arg) {
    if constexpr (!std::is_same_v<Arg, Handle>) {
      return arg;
    } else if constexpr (std::is_pointer_v<Native>) {
      return reinterpret_cast<Native>(arg.bits);
    } else {
      return static_cast<Native>(arg.bits);
    }
  }

  template <class Native>
  int call(Args... args) const {
    using Pointer = int (*)(decltype(pass<Native>(args))...);
    return reinterpret_cast<Pointer>(address)(pass<Native>(args)...);
  }
};

using In = const void*;
using Out = void*;
using Ints = const int*;
using UserFunction = void (*)(void* in, void* inout, int* count, void* datatype);

// Lists the name and the parameter types of each MPI function that mpijax uses.
// tests/native/mpi_declarations.cc checks the list against mpi.h.
// clang-format off
#define MPIJAX_MPI_FUNCTIONS(F)                                                \
  F(Abort, Handle, int)                                                        \
  F(Allgather, In, int, Handle, Out, int, Handle, Handle)                      \
  F(Allgatherv, In, int, Handle, Out, Ints, Ints, Handle, Handle)              \
  F(Allreduce, In, Out, int, Handle, Handle, Handle)                           \
  F(Alltoall, In, int, Handle, Out, int, Handle, Handle)                       \
  F(Alltoallv, In, Ints, Ints, Handle, Out, Ints, Ints, Handle, Handle)        \
  F(Alltoallw, In, Ints, Ints, In, Out, Ints, Ints, In, Handle)                \
  F(Barrier, Handle)                                                           \
  F(Bcast, Out, int, Handle, int, Handle)                                      \
  F(Cancel, Handle*)                                                           \
  F(Comm_create_group, Handle, Handle, int, Handle*)                           \
  F(Comm_free, Handle*)                                                        \
  F(Comm_group, Handle, Handle*)                                               \
  F(Comm_split, Handle, int, int, Handle*)                                     \
  F(Error_class, int, int*)                                                    \
  F(Error_string, int, char*, int*)                                            \
  F(Exscan, In, Out, int, Handle, Handle, Handle)                              \
  F(Finalize)                                                                  \
  F(Finalized, int*)                                                           \
  F(Gather, In, int, Handle, Out, int, Handle, int, Handle)                    \
  F(Gatherv, In, int, Handle, Out, Ints, Ints, Handle, int, Handle)            \
  F(Get_elements_x, const Status*, Handle, std::int64_t*)                      \
  F(Get_version, int*, int*)                                                   \
  F(Group_free, Handle*)                                                       \
  F(Group_incl, Handle, int, Ints, Handle*)                                    \
  F(Iallreduce, In, Out, int, Handle, Handle, Handle, Handle*)                 \
  F(Ibcast, Out, int, Handle, int, Handle, Handle*)                            \
  F(Iprobe, int, int, Handle, int*, Status*)                                   \
  F(Irecv, Out, int, Handle, int, int, Handle, Handle*)                        \
  F(Ireduce, In, Out, int, Handle, Handle, int, Handle, Handle*)               \
  F(Isend, In, int, Handle, int, int, Handle, Handle*)                         \
  F(Op_create, UserFunction, int, Handle*)                                     \
  F(Reduce, In, Out, int, Handle, Handle, int, Handle)                         \
  F(Reduce_scatter, In, Out, Ints, Handle, Handle, Handle)                     \
  F(Reduce_scatter_block, In, Out, int, Handle, Handle, Handle)                \
  F(Scan, In, Out, int, Handle, Handle, Handle)                                \
  F(Scatter, In, int, Handle, Out, int, Handle, int, Handle)                   \
  F(Scatterv, In, Ints, Ints, Handle, Out, int, Handle, int, Handle)           \
  F(Sendrecv, In, int, Handle, int, int, Out, int, Handle, int, int, Handle, Status*) \
  F(Test, Handle*, int*, Status*)                                              \
  F(Type_commit, Handle*)                                                      \
  F(Type_contiguous, int, Handle, Handle*)                                     \
  F(Type_create_hindexed, int, Ints, const std::ptrdiff_t*, Handle, Handle*)   \
  F(Type_free, Handle*)
// clang-format on

#define MPIJAX_DECLARE(name, ...) inline Function<__VA_ARGS__> name{"MPI_" #name};
MPIJAX_MPI_FUNCTIONS(MPIJAX_DECLARE)
#undef MPIJAX_DECLARE

// Looks up the MPI functions and fills in `constants` from `values`. `library` is the path of
// mpi4py's extension module, whose dependencies include the MPI library.
void bind(const std::string& library, const std::map<std::string, std::int64_t>& values);

// Returns true unless the MPI library reports that it does not support CUDA memory.
bool may_be_cuda_aware();

// Converts the integer value of an mpi4py handle to a Handle.
Handle handle(std::int64_t value);

// Replaces each value by its maximum over the ranks. Collective.
void maximise(Handle comm, std::span<std::int64_t> values);
// Returns whether `vote` is true on all ranks. Collective.
bool all_agree(Handle comm, bool vote);

// Creates a communicator of the given ranks of `parent`, numbered in the order of `members`.
// Collective over the members only.
Handle create_subset(Handle parent, std::span<const int> members, int tag);

}  // namespace mpijax::mpi
