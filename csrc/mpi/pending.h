#pragma once

#include <vector>

#include "mpi/api.h"

namespace mpijax::mpi {

// Non-blocking collectives that finish together.
class Pending {
 public:
  // Where the next call puts its request.
  Handle* add() { return &requests_.emplace_back(); }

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
