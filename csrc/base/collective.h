// The description of a collective operation, which a handler fills in and a transport runs.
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

// Returns whether this kind of collective uses one buffer for input and output. That buffer counts
// as a single row. An allreduce may also be given separate input and output buffers.
constexpr bool in_place(Kind kind) { return kind <= Kind::kBcast; }

// The input and output buffers of one array of a pytree, each viewed as rows of `row_bytes` bytes.
struct Leaf {
  const std::byte* in;
  std::byte* out;
  std::size_t row_bytes;
  const Kernel* kernel = nullptr;  // The reduction to apply; null if data is only moved.
};

// A range of consecutive rows. The same range applies to every leaf.
struct Rows {
  std::size_t first = 0;
  std::size_t count = 0;
};

// Stands for "no rank", like MPI_PROC_NULL.
inline constexpr int kNoRank = -1;

// One collective operation on all leaves of a pytree. A Collective owns nothing: the caller keeps
// the call, the spans, the device and the leaves' buffers alive until the operation has finished.
struct Collective {
  Kind kind;
  const Call* call;
  std::span<const Leaf> leaves = {};
  std::size_t in_rows = 1;   // The number of rows that this rank reads from `in`.
  std::size_t out_rows = 1;  // The number of rows that this rank writes to `out`.

  // The root of a rooted collective. After a reduce, `out` is unspecified on the other ranks.
  int root = 0;

  // The options of a scan. After an exclusive scan, `out` is unspecified on the scan's first rank.
  bool exclusive = false;
  bool reverse = false;

  // For allgather, gather, scatter and alltoall, indexed by peer: the rows of `in` that are sent to
  // that peer, and the rows of `out` that are received from that peer.
  std::span<const Rows> sent = {};
  std::span<const Rows> received = {};
  // `longest` is the largest number of rows that any rank sends to any rank. Unless `ragged` is
  // set, every block has `longest` rows and the blocks lie in rank order. Both fields are the same
  // on all ranks, so a transport may use them to choose its algorithm.
  std::size_t longest = 1;
  bool ragged = false;

  // The peers of a shift.
  int dest = kNoRank;
  int source = kNoRank;

  // Where the arrays live. The transports in gpu/ use the device to copy them.
  const Device* device = nullptr;
  // Whether to split a large collective into pieces, which bounds its temporary memory. This field
  // must be the same on all ranks.
  bool in_pieces = false;

  // Returns the size of one row, summed over the leaves.
  std::size_t row_bytes() const {
    std::size_t total = 0;
    for (const Leaf& leaf : leaves) total += leaf.row_bytes;
    return total;
  }

  // Returns the same collective for other leaves.
  Collective with(std::span<const Leaf> other) const {
    Collective copy = *this;
    copy.leaves = other;
    return copy;
  }
};

}  // namespace mpijax
