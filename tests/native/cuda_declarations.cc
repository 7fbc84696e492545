// Checks the declarations of CUDA and NCCL in csrc/gpu against NVIDIA's headers. The test passes if
// this file compiles.
#include <cuda.h>
#include <nccl.h>

#include "gpu/nccl_api.h"
#include "same_abi.h"

namespace mpijax::gpu {

template <class... Ours, class Result, class... Theirs>
constexpr bool matches(const Symbol<Ours...>&, Result (*)(Theirs...)) {
  return sizeof(Result) == sizeof(int) && (same_argument<Ours, Theirs>() && ...);
}

#define CHECK_CUDA(name, ...) static_assert(matches(cuda::name, &::name), #name);
MPIJAX_CUDA_FUNCTIONS(CHECK_CUDA)
#define CHECK_NCCL(name, ...) static_assert(matches(nccl::name, &::name), #name);
MPIJAX_NCCL_FUNCTIONS(CHECK_NCCL)

static_assert(std::is_same_v<CUstream, CUstream_st*> && sizeof(CUuuid) == sizeof(Uuid));
static_assert(cuda::kPortable == CU_MEMHOSTALLOC_PORTABLE &&
              cuda::kWithoutTiming == CU_EVENT_DISABLE_TIMING);
static_assert(CUDA_SUCCESS == 0 && ncclSuccess == 0 && cuda::kNotReady == CUDA_ERROR_NOT_READY);

#define SAME(name) static_assert(int{nccl::k##name} == int{nccl##name});
SAME(Int8)
SAME(Uint8)
SAME(Int32)
SAME(Uint32)
SAME(Int64) SAME(Uint64) SAME(Float32) SAME(Float64) SAME(Sum) SAME(Prod) SAME(Max) SAME(Min)

}  // namespace mpijax::gpu
