// An MPI handle and an MPI communicator, declared without mpi.h so that every layer can hold them.
#pragma once

#include <bit>
#include <cstdint>
#include <numeric>
#include <vector>

namespace mpijax {
namespace mpi {

// An opaque MPI handle. MPICH's handles are ints and Open MPI's are pointers. When MPI writes an
// int through a Handle*, the int must land in the low half of `bits`, which requires little endian.
struct Handle {
  std::uint64_t bits = 0;
  bool operator==(const Handle&) const = default;
};
static_assert(std::endian::native == std::endian::little);

struct Traffic;

}  // namespace mpi

// An MPI communicator with its size and this process's rank. A Group does not own the communicator.
struct Group {
  mpi::Handle comm;
  int rank;
  int size;
  // The account of the calls on `comm`. A group that transports use must have an account.
  mpi::Traffic* traffic = nullptr;

  // Returns 0, 1, ..., size - 1.
  std::vector<int> ranks() const {
    std::vector<int> all(size);
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
};

}  // namespace mpijax
