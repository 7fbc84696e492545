// What a handler asks of a transport.
#pragma once

#include <cstddef>
#include <span>

#include "base/call.h"
#include "base/device.h"

namespace mpijax {

struct Kernel;

enum class Kind {
  kBarrier,
  kAllreduce,
  kReduce,
  kScan,
  kBcast,
  kReduceScatter,
  kAllgather,
  kGather,
  kScatter,
  kAlltoall,
  kShift,
};

// These work on one buffer, which counts as a single row. An allreduce may also have two.
constexpr bool in_place(Kind kind) { return kind <= Kind::kBcast; }

// One array of a pytree, seen as rows of equal size.
struct Leaf {
  const std::byte* in;
  std::byte* out;
  std::size_t row_bytes;
  const Kernel* kernel = nullptr;  // for reductions
};

struct Rows {
  std::size_t first = 0;
  std::size_t count = 0;
};

inline constexpr int kNobody = -1;

struct Collective {
  Kind kind;
  const Call* call;
  std::span<const Leaf> leaves = {};
  std::size_t in_rows = 1;   // rows of `in` that this rank reads
  std::size_t out_rows = 1;  // rows of `out` that this rank writes

  int root = 0;  // reduce leaves anything in `out` on the other ranks

  bool exclusive = false;  // scan: leaves anything in `out` on the first rank
  bool reverse = false;

  // From allgather on: by peer, the rows of `in` that go there and the rows of `out` that it fills.
  std::span<const Rows> sent = {};
  std::span<const Rows> received = {};
  // All ranks agree on these two, so they can choose the algorithm.
  std::size_t longest = 1;  // the most rows that any rank sends to any rank
  bool ragged = false;      // if not, all blocks have `longest` rows and lie in rank order

  int dest = kNobody;  // shift
  int source = kNobody;

  const Device* device = nullptr;  // for the transports in gpu/
  bool in_pieces = false;          // all ranks want a large one cut up, to bound the memory for it

  std::size_t row_bytes() const {
    std::size_t total = 0;
    for (const Leaf& leaf : leaves) total += leaf.row_bytes;
    return total;
  }

  Collective with(std::span<const Leaf> other) const {
    Collective copy = *this;
    copy.leaves = other;
    return copy;
  }
};

}  // namespace mpijax
