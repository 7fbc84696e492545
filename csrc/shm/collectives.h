#pragma once

#include <vector>

#include "base/collective.h"
#include "shm/steps.h"

namespace mpijax::shm {

// Every collective as a sequence of steps. Each takes at least one, so that calls are compared.
class Collectives {
 public:
  explicit Collectives(Steps steps) : steps_(std::move(steps)), sources_(steps_.size()) {}
  void run(const Collective& c);

 private:
  // Whole elements of one leaf, and where they lie in a slot.
  struct Run {
    const Leaf* leaf;
    std::size_t start, bytes, offset;
  };

  template <class Reduce>
  void for_each_batch(const Collective& c, std::size_t capacity, Reduce reduce);
  template <class Visit>
  void for_each_share(int rank, std::size_t batch_bytes, Visit visit) const;
  void fold(const Run& run, std::byte* out, const std::byte* own, int first, int last);

  void reduce_directly(const Collective& c, std::size_t bytes);
  void reduce_in_shares(const Collective& c, std::size_t bytes);
  void reduce_in_levels(const Collective& c, std::size_t bytes);
  void reduce_scatter(const Collective& c, std::size_t bytes);
  void move(const Collective& c);

  // In a slot that holds a piece for each other rank, the position of the one for `to`.
  std::size_t piece(int from, int to) const { return to - (to > from); }

  Steps steps_;
  std::vector<Run> batch_;
  std::vector<const void*> sources_;
  std::vector<std::byte> total_;
};

}  // namespace mpijax::shm
