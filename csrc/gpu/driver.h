// Declares the part of the CUDA driver API that mpijax uses, so that the build needs no CUDA
// headers. tests/native/cuda_declarations.cc checks the declarations against NVIDIA's headers.
#pragma once

#include <array>
#include <cstddef>

#include "gpu/library.h"

struct CUstream_st;
struct CUctx_st;
struct CUevent_st;

namespace mpijax::gpu {

using Address = unsigned long long;
using Uuid = std::array<char, 16>;

// clang-format off
#define MPIJAX_CUDA_FUNCTIONS(F)                                             \
  F(cuInit, unsigned)                                                        \
  F(cuGetErrorString, int, const char**)                                     \
  F(cuDeviceGetCount, int*)                                                  \
  F(cuDeviceGetUuid_v2, Uuid*, int)                                          \
  F(cuCtxGetDevice, int*)                                                    \
  F(cuCtxPushCurrent_v2, CUctx_st*)                                          \
  F(cuCtxPopCurrent_v2, CUctx_st**)                                          \
  F(cuStreamGetCtx, CUstream_st*, CUctx_st**)                                \
  F(cuStreamQuery, CUstream_st*)                                             \
  F(cuStreamSynchronize, CUstream_st*)                                       \
  F(cuEventCreate, CUevent_st**, unsigned)                                   \
  F(cuEventDestroy_v2, CUevent_st*)                                          \
  F(cuEventRecord, CUevent_st*, CUstream_st*)                                \
  F(cuEventQuery, CUevent_st*)                                               \
  F(cuMemHostAlloc, void**, std::size_t, unsigned)                           \
  F(cuMemFreeHost, void*)                                                    \
  F(cuMemcpyDtoHAsync_v2, void*, Address, std::size_t, CUstream_st*)         \
  F(cuMemcpyHtoDAsync_v2, Address, const void*, std::size_t, CUstream_st*)   \
  F(cuMemcpyDtoDAsync_v2, Address, Address, std::size_t, CUstream_st*)       \
  F(cuMemsetD32Async, Address, unsigned, std::size_t, CUstream_st*)          \
  F(cuMemsetD8Async, Address, unsigned char, std::size_t, CUstream_st*)
// clang-format on

namespace cuda {
#define MPIJAX_DECLARE(name, ...) inline Symbol<__VA_ARGS__> name{#name};
MPIJAX_CUDA_FUNCTIONS(MPIJAX_DECLARE)
#undef MPIJAX_DECLARE

// CU_MEMHOSTALLOC_PORTABLE, CU_EVENT_DISABLE_TIMING and CUDA_ERROR_NOT_READY.
inline constexpr unsigned kPortable = 1, kWithoutTiming = 2;
inline constexpr int kNotReady = 600;
}  // namespace cuda

// Loads the driver on the first call, and returns whether it has all the functions above.
bool has_driver();

// Returns the number of GPUs, or zero without a driver. This initialises the driver, after which
// changes to CUDA_VISIBLE_DEVICES have no effect.
int device_count();

}  // namespace mpijax::gpu
