// Maps a reduction kernel to the MPI datatype and operator that compute it.
#pragma once

#include <algorithm>

#include "base/settings.h"
#include "mpi/api.h"
#include "reduce/kernel.h"

namespace mpijax::mpi {

struct Reduction {
  Handle type;
  Handle op;
};

// Returns the datatype and operator for a kernel. Only sums and products of float32 and float64 use
// MPI's built-in operators. In other cases the built-in operators lose NaNs, saturate or abort, so
// the kernel is registered as a user-defined operator.
Reduction reduction(const Kernel& kernel);
// Returns whether the kernel maps to one of MPI's built-in operators.
bool is_builtin(const Kernel& kernel);

// Splits `bytes` bytes into chunks of whole elements that are small enough for one MPI call, and
// calls visit(offset in bytes, number of elements) for each chunk.
template <class Visit>
void for_each_chunk(const Kernel& kernel, std::size_t bytes, Visit visit) {
  const std::size_t step =
      std::max<std::size_t>(settings.count_limit / kernel.width, 1) * kernel.width;
  for (std::size_t offset = 0; offset < bytes; offset += step) {
    visit(offset, static_cast<int>(std::min(step, bytes - offset) / kernel.width));
  }
}

}  // namespace mpijax::mpi
