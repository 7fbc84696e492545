#pragma once

#include <bit>
#include <cstdint>
#include <numeric>
#include <vector>

namespace mpijax {
namespace mpi {

// MPICH's handles are ints and Open MPI's are pointers. An int is written to the low half.
struct Handle {
  std::uint64_t bits = 0;
  bool operator==(const Handle&) const = default;
};
static_assert(std::endian::native == std::endian::little);

}  // namespace mpi

// An MPI communicator, and this process's place in it.
struct Group {
  mpi::Handle comm;
  int rank;
  int size;

  std::vector<int> ranks() const {
    std::vector<int> all(size);
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
};

}  // namespace mpijax
