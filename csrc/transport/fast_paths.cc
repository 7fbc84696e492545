// The wrapper that takes shifts and large blocks off the shared-memory collectives, where another
// method is faster.
#include "base/settings.h"
#include "transport/exchange.h"
#include "transport/transports.h"
#include "transport/wrapper.h"

namespace mpijax {
namespace {

// Runs a shift as one send and one receive, so that a rank waits only for its two peers.
class PeerShifts : public Transport {
 public:
  PeerShifts(Group group, const std::vector<int>& nodes) : exchange_(group, nodes) {}

  TransportKind kind() const override { return TransportKind::kPeerShifts; }

  void run(const Collective& c) override {
    for (const Leaf& leaf : c.leaves) {
      const std::uint64_t label = c.call->signature;
      shm::Message sent{c.dest, {const_cast<std::byte*>(leaf.in), leaf.row_bytes}, label};
      shm::Message received{c.source, {leaf.out, leaf.row_bytes}, label};
      exchange_.run({&sent, c.dest != kNoRank}, {&received, c.source != kNoRank});
    }
  }

 private:
  Exchange exchange_;
};

class FastPaths : public Wrapper {
 public:
  FastPaths(TransportPtr inner, Group group, const std::vector<int>& nodes)
      : Wrapper(std::move(inner)),
        group_(group),
        nodes_(nodes),
        is_one_node_(kind() == TransportKind::kShm) {}

  void run(const Collective& c) override {
    // The `check` and `strict` settings compare each call on all ranks, which PeerShifts cannot do.
    if (c.kind == Kind::kShift && !settings.check && !settings.strict) {
      if (!shifts_) {
        compare_calls(c);
        shifts_ = packed(std::make_unique<PeerShifts>(group_, nodes_), group_.size);
      }
      return shifts_->run(c);
    }
    if (!is_one_node_ || !moves_large_blocks(c)) return inner_->run(c);
    compare_calls(c);
    if (!single_copy_) single_copy_ = make_packed_mpi(group_);
    single_copy_->run(c);
  }

 private:
  // Returns whether this is an allgather or alltoall whose largest block, averaged over the leaves,
  // reaches kSingleCopyBytes.
  static bool moves_large_blocks(const Collective& c) {
    const bool is_all_to_all = c.kind == Kind::kAllgather || c.kind == Kind::kAlltoall;
    return is_all_to_all && c.longest * c.row_bytes() >=
                                kSingleCopyBytes * std::max<std::size_t>(c.leaves.size(), 1);
  }

  // Runs a barrier that compares the ranks' calls. The caller is about to block inside MPI, where a
  // rank that never arrives could not be reported.
  void compare_calls(const Collective& c) { inner_->run({.kind = Kind::kBarrier, .call = c.call}); }

  Group group_;
  const std::vector<int>& nodes_;
  bool is_one_node_;
  TransportPtr shifts_, single_copy_;
};

}  // namespace

TransportPtr with_fast_paths(TransportPtr inner, Group group, const std::vector<int>& nodes) {
  return std::make_unique<FastPaths>(std::move(inner), group, nodes);
}

}  // namespace mpijax
