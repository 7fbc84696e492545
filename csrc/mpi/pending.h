// Tracks the MPI requests of non-blocking collectives.
#pragma once

#include <vector>

#include "mpi/api.h"

namespace mpijax::mpi {

// A set of non-blocking collectives that is finished when all of them are. MPI cannot cancel a
// collective, so the caller must keep the buffers alive until test() returns true.
class Pending {
 public:
  // Returns the address to pass as the request argument of the next non-blocking call.
  Handle* add() { return &requests_.emplace_back(); }

  // Polls MPI, and returns whether all the collectives have finished.
  bool test() {
    for (; finished_ < requests_.size(); ++finished_) {
      int flag = 0;
      Status status;
      Test(&requests_[finished_], &flag, &status);
      if (!flag) return false;
    }
    return true;
  }

 private:
  std::vector<Handle> requests_;
  std::size_t finished_ = 0;
};

}  // namespace mpijax::mpi
