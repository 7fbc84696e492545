// The collectives for ranks that all chunk on one node and share memory.
#pragma once

#include <vector>

#include "base/collective.h"
#include "shm/steps.h"

namespace mpijax::shm {

// Runs each collective as a sequence of steps (see steps.h), and returns when this rank's part is
// done. All ranks must chunk the same collectives in the same order. Even an empty collective takes
// one step, so that the ranks' calls are always compared. Data is copied through the slots, so no
// rank accesses the buffers of another rank.
class Collectives {
 public:
  explicit Collectives(Steps steps) : steps_(std::move(steps)), sources_(steps_.size()) {}
  void run(const Collective& c);

 private:
  // A range of whole elements of one leaf. `start` is the range's position in the leaf's row, and
  // `offset` is its position in a slot. Both are in bytes.
  struct Chunk {
    const Leaf* leaf;
    std::size_t start, bytes, offset;
  };

  template <class Reduce>
  void for_each_batch(const Collective& c, std::size_t capacity, Reduce reduce);
  template <class Visit>
  void for_each_chunk_in_shard(int rank, std::size_t batch_bytes, Visit visit) const;
  void fold(const Chunk& chunk, std::byte* out, const std::byte* own, int first, int last);

  void reduce_directly(const Collective& c, std::size_t bytes);
  void reduce_in_shards(const Collective& c, std::size_t bytes);
  void reduce_in_levels(const Collective& c, std::size_t bytes);
  void reduce_scatter(const Collective& c, std::size_t bytes);
  void move(const Collective& c);

  // Returns the index of the piece for rank `to` in the slot of rank `from`, when that slot holds
  // one piece for each other rank.
  std::size_t piece(int from, int to) const { return to - (to > from); }

  Steps steps_;
  std::vector<Chunk> batch_;          // The chunks that are being reduced.
  std::vector<const void*> sources_;  // Scratch space for the operands of a kernel.
  std::vector<std::byte> total_;      // The running total of reduce_in_levels.
};

}  // namespace mpijax::shm
