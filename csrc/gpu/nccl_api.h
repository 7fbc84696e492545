// Declares the part of NCCL's API that mpijax uses, so that the build needs no NCCL headers, and
// the functions that find and load the library.
#pragma once

#include <cstddef>
#include <string>

#include "gpu/driver.h"

struct ncclComm;

namespace mpijax::gpu::nccl {

struct UniqueId {
  char bytes[128];
};

enum Type : int { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kFloat32 = 7, kFloat64 };
enum Op : int { kSum, kProd, kMax, kMin };

using In = const void*;
using Out = void*;

// clang-format off
#define MPIJAX_NCCL_FUNCTIONS(F)                                                     \
  F(ncclGetVersion, int*)                                                            \
  F(ncclGetUniqueId, UniqueId*)                                                      \
  F(ncclCommInitRank, ncclComm**, int, UniqueId, int)                                \
  F(ncclCommDestroy, ncclComm*)                                                      \
  F(ncclCommAbort, ncclComm*)                                                        \
  F(ncclCommGetAsyncError, ncclComm*, int*)                                          \
  F(ncclGroupStart)                                                                  \
  F(ncclGroupEnd)                                                                    \
  F(ncclAllReduce, In, Out, std::size_t, Type, Op, ncclComm*, CUstream_st*)          \
  F(ncclReduce, In, Out, std::size_t, Type, Op, int, ncclComm*, CUstream_st*)        \
  F(ncclReduceScatter, In, Out, std::size_t, Type, Op, ncclComm*, CUstream_st*)      \
  F(ncclBroadcast, In, Out, std::size_t, Type, int, ncclComm*, CUstream_st*)         \
  F(ncclAllGather, In, Out, std::size_t, Type, ncclComm*, CUstream_st*)              \
  F(ncclSend, In, std::size_t, Type, int, ncclComm*, CUstream_st*)                   \
  F(ncclRecv, Out, std::size_t, Type, int, ncclComm*, CUstream_st*)
// clang-format on

#define MPIJAX_DECLARE(name, ...) inline Symbol<__VA_ARGS__> name{#name};
MPIJAX_NCCL_FUNCTIONS(MPIJAX_DECLARE)
#undef MPIJAX_DECLARE

// Returns whether a copy of NCCL is installed, without loading it.
bool is_installed();

// Loads the copy of NCCL that JAX uses on the first call, and returns whether it has all the
// functions above.
bool load();

// Return the file of the loaded library, and its version, such as 22707 for 2.27.7. `load` must
// have succeeded.
std::string path();
int version();

}  // namespace mpijax::gpu::nccl
