// The transport that maps each collective to MPI's collectives. Data that is too large for MPI's
// int counts is split into several calls or described by derived datatypes.
#include <deque>
#include <optional>

#include "journal/wait.h"
#include "mpi/message.h"
#include "mpi/pending.h"
#include "mpi/reduction.h"
#include "mpi/traffic.h"
#include "transport/transports.h"

namespace mpijax {
namespace {

using mpi::constants;

// Returns the bytes of the given rows of an array.
Span block(const std::byte* base, Rows rows, std::size_t row_bytes) {
  return {const_cast<std::byte*>(base) + rows.first * row_bytes, rows.count * row_bytes};
}

// The counts and displacements of a call such as MPI_Alltoallv. They are in bytes, or in elements
// if `row_bytes` is given as a number of elements.
struct Layout {
  Layout(std::span<const Rows> blocks, std::size_t row_bytes) {
    for (const Rows& rows : blocks) {
      counts.push_back(static_cast<int>(rows.count * row_bytes));
      offsets.push_back(static_cast<int>(rows.first * row_bytes));
    }
  }
  std::vector<int> counts, offsets;
};

// The counts and datatypes for MPI_Alltoallw. The datatypes carry the displacements, so this is the
// only collective that can address blocks at any offset.
struct WideLayout {
  WideLayout(const std::byte* base, std::span<const Rows> blocks, std::size_t row_bytes) {
    for (const Rows& rows : blocks) {
      const mpi::Message& message = messages.emplace_back(base, block(base, rows, row_bytes));
      counts.push_back(message.count);
      wide_types.push_back(message.type.bits);
      narrow_types.push_back(static_cast<std::uint32_t>(message.type.bits));
    }
  }
  // Returns the array of datatypes, in the handle width of the loaded MPI library.
  const void* types() const {
    return constants.wide_handles ? static_cast<const void*>(wide_types.data())
                                  : narrow_types.data();
  }
  std::deque<mpi::Message> messages;
  std::vector<int> counts;
  std::vector<std::uint64_t> wide_types;
  std::vector<std::uint32_t> narrow_types;
};

// Calls visit(data, count) for consecutive pieces of the leaf's output, each small enough for an
// int count.
template <class Visit>
void for_each_piece(const Leaf& leaf, Visit visit) {
  for (std::size_t done = 0; done < leaf.row_bytes; done += settings.count_limit)
    visit(leaf.out + done, static_cast<int>(std::min(settings.count_limit, leaf.row_bytes - done)));
}

// A non-blocking allreduce, reduce or bcast, which works in place on each leaf's output.
class MpiWork : public Work {
 public:
  MpiWork(const Collective& c, mpi::Handle comm, int rank) {
    in_flight_.start(c.row_bytes());
    for (const Leaf& leaf : c.leaves) {
      if (c.kind == Kind::kBcast) {
        for_each_piece(leaf, [&](std::byte* data, int count) {
          mpi::Ibcast(data, count, constants.byte, c.root, comm, pending_.add());
        });
        continue;
      }
      const mpi::Reduction r = mpi::reduction(*leaf.kernel);
      mpi::for_each_chunk(*leaf.kernel, leaf.row_bytes, [&](std::size_t offset, int count) {
        std::byte* const data = leaf.out + offset;
        if (c.kind == Kind::kAllreduce) {
          mpi::Iallreduce(constants.in_place, data, count, r.type, r.op, comm, pending_.add());
        } else {
          mpi::Ireduce(rank == c.root ? constants.in_place : data, rank == c.root ? data : nullptr,
                       count, r.type, r.op, c.root, comm, pending_.add());
        }
      });
    }
  }

  bool test() override {
    if (!pending_.test()) return false;
    in_flight_.finish();
    return true;
  }

 private:
  InFlight in_flight_;
  mpi::Pending pending_;
};

class MpiTransport : public Transport {
 public:
  MpiTransport(Group group, Memory memory)
      : group_(group), comm_(group.comm), rank_(group.rank), size_(group.size), memory_(memory) {}

  TransportKind kind() const override { return TransportKind::kMpi; }

  void run(const Collective& c) override {
    // Creating the reversed communicator is collective. Do it in the first shift, even an empty
    // shift, so that no later shift waits for all ranks.
    const bool is_reversed = c.kind == Kind::kShift || (c.kind == Kind::kScan && c.reverse);
    const Group& used = is_reversed ? reversed() : group_;
    used.traffic->count_collective(used, c.call->signature);
    try {
      run_leaves(c);
    } catch (...) {
      // This rank has done only a part of the collective, so upset the balance.
      ++used.traffic->collective_balance;
      throw;
    }
  }

  WorkPtr start(const Collective& c) override {
    if (c.kind != Kind::kAllreduce && c.kind != Kind::kReduce && c.kind != Kind::kBcast)
      return Transport::start(c);
    group_.traffic->count_collective(group_, c.call->signature);
    return std::make_unique<MpiWork>(c, comm_, rank_);
  }

 private:
  void run_leaves(const Collective& c) {
    if (c.kind == Kind::kBarrier) return mpi::Barrier(comm_);
    for (const Leaf& leaf : c.leaves) {
      if (leaf.row_bytes == 0 || c.longest == 0) continue;
      if (c.kind == Kind::kReduceScatter) {
        reduce_scatter(c, leaf);
      } else if (leaf.kernel) {
        reduce(c, leaf);
      } else if (c.kind == Kind::kBcast) {
        bcast(leaf, c.root);
      } else if (c.kind == Kind::kShift) {
        shift(c, leaf);
      } else if (!fits(c.longest * leaf.row_bytes)) {
        move_large(c, leaf);
      } else if (c.ragged) {
        move_ragged(c, leaf);
      } else {
        move_even(c, leaf);
      }
    }
  }

  // Returns whether an int can address one block of this size from every rank.
  bool fits(std::size_t bytes) const { return bytes <= settings.count_limit / size_; }

  void reduce(const Collective& c, const Leaf& leaf) {
    const mpi::Reduction r = mpi::reduction(*leaf.kernel);
    mpi::for_each_chunk(*leaf.kernel, leaf.row_bytes, [&](std::size_t offset, int count) {
      std::byte* const data = leaf.out + offset;
      if (c.kind == Kind::kAllreduce) {
        mpi::Allreduce(leaf.in == leaf.out ? constants.in_place : leaf.in + offset, data, count,
                       r.type, r.op, comm_);
      } else if (c.kind == Kind::kScan) {
        (c.exclusive ? mpi::Exscan : mpi::Scan)(constants.in_place, data, count, r.type, r.op,
                                                c.reverse ? reversed().comm : comm_);
      } else if (c.root != 0 && !constants.reduces_in_place) {
        // An allreduce gives the root the same result, and needs no second buffer.
        mpi::Allreduce(constants.in_place, data, count, r.type, r.op, comm_);
      } else if (rank_ == c.root) {
        mpi::Reduce(constants.in_place, data, count, r.type, r.op, c.root, comm_);
      } else {
        mpi::Reduce(data, nullptr, count, r.type, r.op, c.root, comm_);
      }
    });
  }

  void reduce_scatter(const Collective& c, const Leaf& leaf) {
    const mpi::Reduction r = mpi::reduction(*leaf.kernel);
    const std::size_t row_count = leaf.row_bytes / leaf.kernel->width;
    // For tiny arrays only latency matters, and an allreduce takes half as many rounds as a reduce
    // followed by a scatter.
    alignas(64) std::byte all[512];
    if (memory_ == Memory::kHost && c.in_rows * leaf.row_bytes <= sizeof all) {
      mpi::Allreduce(leaf.in, all, static_cast<int>(c.in_rows * row_count), r.type, r.op, comm_);
      const Span own = block(all, c.sent[rank_], leaf.row_bytes);
      return copy_bytes(leaf.out, own.data, own.bytes);
    }
    if (fits(c.longest * leaf.row_bytes)) {
      if (c.ragged) {
        const Layout parts(c.sent, row_count);
        return mpi::Reduce_scatter(leaf.in, leaf.out, parts.counts.data(), r.type, r.op, comm_);
      }
      const auto count = static_cast<int>(c.longest * row_count);
      return mpi::Reduce_scatter_block(leaf.in, leaf.out, count, r.type, r.op, comm_);
    }
    // The blocks are too large for int counts, so reduce each block to its owner separately.
    for (int root = 0; root < size_; ++root) {
      const Span part = block(leaf.in, c.sent[root], leaf.row_bytes);
      mpi::for_each_chunk(*leaf.kernel, part.bytes, [&](std::size_t offset, int count) {
        mpi::Reduce(part.data + offset, root == rank_ ? leaf.out + offset : nullptr, count, r.type,
                    r.op, root, comm_);
      });
    }
  }

  void bcast(const Leaf& leaf, int root) {
    for_each_piece(leaf, [&](std::byte* data, int count) {
      mpi::Bcast(data, count, constants.byte, root, comm_);
    });
  }

  // Sends on the private reversed communicator, where a wildcard receive of the program cannot take
  // the message.
  void shift(const Collective& c, const Leaf& leaf) {
    const auto peer = [&](int rank) {
      return rank == kNoRank ? constants.proc_null : size_ - 1 - rank;
    };
    const std::size_t bytes = c.longest * leaf.row_bytes;
    for (std::size_t done = 0; done < bytes; done += settings.count_limit) {
      const auto count = static_cast<int>(std::min(settings.count_limit, bytes - done));
      mpi::Status status;
      mpi::Sendrecv(leaf.in + done, count, constants.byte, peer(c.dest), 0, leaf.out + done, count,
                    constants.byte, peer(c.source), 0, reversed().comm, &status);
    }
  }

  // Runs an allgather, alltoall, gather or scatter whose blocks all have the same size.
  void move_even(const Collective& c, const Leaf& leaf) {
    const auto count = static_cast<int>(c.longest * leaf.row_bytes);
    const mpi::Handle byte = constants.byte;
    if (c.kind == Kind::kAllgather || c.kind == Kind::kAlltoall) {
      (c.kind == Kind::kAllgather ? mpi::Allgather : mpi::Alltoall)(leaf.in, count, byte, leaf.out,
                                                                    count, byte, comm_);
    } else {
      (c.kind == Kind::kGather ? mpi::Gather : mpi::Scatter)(leaf.in, count, byte, leaf.out, count,
                                                             byte, c.root, comm_);
    }
  }

  // Runs an allgather, alltoall, gather or scatter whose blocks differ in size.
  void move_ragged(const Collective& c, const Leaf& leaf) {
    const Layout sent(c.sent, leaf.row_bytes), received(c.received, leaf.row_bytes);
    const mpi::Handle byte = constants.byte;
    // Empty arrays may share an address, which MPICH rejects as aliased buffers.
    std::byte unused[2];
    const std::byte* const in = c.in_rows ? leaf.in : &unused[0];
    std::byte* const out = c.out_rows ? leaf.out : &unused[1];
    if (c.kind == Kind::kAllgather) {
      mpi::Allgatherv(in, sent.counts[rank_], byte, out, received.counts.data(),
                      received.offsets.data(), byte, comm_);
    } else if (c.kind == Kind::kGather) {
      mpi::Gatherv(in, sent.counts[c.root], byte, out, received.counts.data(),
                   received.offsets.data(), byte, c.root, comm_);
    } else if (c.kind == Kind::kScatter) {
      mpi::Scatterv(in, sent.counts.data(), sent.offsets.data(), byte, out, received.counts[c.root],
                    byte, c.root, comm_);
    } else {
      mpi::Alltoallv(in, sent.counts.data(), sent.offsets.data(), byte, out, received.counts.data(),
                     received.offsets.data(), byte, comm_);
    }
  }

  // Runs an allgather, alltoall, gather or scatter that is too large for int displacements.
  void move_large(const Collective& c, const Leaf& leaf) {
    std::byte unused[2];
    const std::byte* const in = c.in_rows ? leaf.in : &unused[0];
    std::byte* const out = c.out_rows ? leaf.out : &unused[1];
    const WideLayout sent(in, c.sent, leaf.row_bytes), received(out, c.received, leaf.row_bytes);
    const std::vector<int> zeros(size_);
    mpi::Alltoallw(in, sent.counts.data(), zeros.data(), sent.types(), out, received.counts.data(),
                   zeros.data(), received.types(), comm_);
  }

  // Returns a private communicator with the ranks in reverse order, for reverse scans and for
  // shifts. The first call is collective.
  const Group& reversed() {
    if (!reversed_) reversed_.emplace(group_, 0, size_ - rank_, size_ - 1 - rank_, size_);
    return reversed_->group();
  }

  Group group_;
  mpi::Handle comm_;
  int rank_, size_;
  Memory memory_;
  std::optional<mpi::OwnedComm> reversed_;
};

}  // namespace

TransportPtr make_mpi(Group group, Memory memory) {
  return std::make_unique<MpiTransport>(group, memory);
}

}  // namespace mpijax
