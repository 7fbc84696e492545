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

// MPI's own operators serve float sums and products. Elsewhere they lose NaNs, saturate or abort,
// so our kernel becomes a user-defined operator.
Reduction reduction(const Kernel& kernel);
bool is_builtin(const Kernel& kernel);

// Calls visit(offset in bytes, count of elements) for pieces that are small enough for MPI.
template <class Visit>
void for_each_chunk(const Kernel& kernel, std::size_t bytes, Visit visit) {
  const std::size_t step =
      std::max<std::size_t>(settings.count_limit / kernel.width, 1) * kernel.width;
  for (std::size_t offset = 0; offset < bytes; offset += step) {
    visit(offset, static_cast<int>(std::min(step, bytes - offset) / kernel.width));
  }
}

}  // namespace mpijax::mpi
