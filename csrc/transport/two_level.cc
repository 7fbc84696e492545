// The hierarchical transport for several nodes. It combines data within each node through shared
// memory, communicates between the nodes' leaders through MPI, and distributes the result within
// each node. A node's leader is its lowest rank. Ranks may be placed on the nodes in any order.
#include <algorithm>
#include <atomic>
#include <map>

#include "base/buffer.h"
#include "mpi/api.h"
#include "mpi/traffic.h"
#include "transport/stages.h"
#include "transport/transports.h"

namespace mpijax {
namespace {

// Records which ranks are on which node. Ranks with equal `labels` share a node.
struct Placement {
  Placement(const std::vector<int>& labels, int rank) {
    std::map<int, int> numbers;  // Nodes are numbered in the order of their leaders.
    for (const int label : labels) {
      const int node = numbers.try_emplace(label, numbers.size()).first->second;
      members.resize(numbers.size());
      local_rank_of.push_back(static_cast<int>(members[node].size()));
      members[node].push_back(static_cast<int>(node_of.size()));
      node_of.push_back(node);
    }
    own_node = node_of[rank];
    is_leader = local_rank_of[rank] == 0;
  }
  const std::vector<int>& local_members() const { return members[own_node]; }

  std::vector<int> node_of, local_rank_of;  // Indexed by rank.
  std::vector<std::vector<int>> members;    // Indexed by node.
  int own_node;
  bool is_leader;
};

// Copies of a collective's leaves, whose `out` points to temporary buffers of `rows` rows.
struct Scratch {
  Scratch(std::span<const Leaf> like, std::size_t rows) : leaves(like.begin(), like.end()) {
    for (Leaf& leaf : leaves)
      leaf.out = buffers.emplace_back(allocate(rows * leaf.row_bytes)).get();
  }
  std::vector<Leaf> leaves;
  std::vector<Buffer> buffers;
};

// Returns in-place leaves that treat the first `rows` rows of each `out` as a single row.
std::vector<Leaf> as_single_rows(std::span<const Leaf> leaves, std::size_t rows) {
  std::vector<Leaf> joined;
  for (const Leaf& leaf : leaves)
    joined.push_back({leaf.out, leaf.out, rows * leaf.row_bytes, leaf.kernel});
  return joined;
}

// One level of the hierarchy: the ranks within a node, or the leaders of all nodes. Each level uses
// up an MPI communicator, and MPI libraries allow only a limited number.
struct Level {
  Level(Group group, int color, int rank, std::size_t size)
      : comm(group, color, group.rank, rank, static_cast<int>(size)), members(comm.group()) {}

  static Level within(Group group, const Placement& placement) {
    return {group, placement.own_node, placement.local_rank_of[group.rank],
            placement.local_members().size()};
  }
  static Level between(Group group, const Placement& placement) {
    return {group, placement.is_leader ? 0 : mpi::constants.undefined, placement.own_node,
            placement.members.size()};
  }

  const mpi::OwnedComm comm;
  const Group members;
};

// A second pair of levels, for non-blocking calls. These use MPI within the node too, because the
// shared-memory collectives always block.
struct StartedLevels : StageQueue {
  // Communicators beyond this limit run their non-blocking calls on flat MPI.
  static constexpr int kMaxInstances = 64;
  static inline std::atomic<int> count{0};

  StartedLevels(Group group, const Placement& placement)
      : within(Level::within(group, placement)), between(Level::between(group, placement)) {
    if (within.members.size > 1) node = make_packed_mpi(within.members);
    if (placement.is_leader) leaders = make_packed_mpi(between.members);
    ++count;
  }
  ~StartedLevels() { --count; }

  const Level within, between;
  TransportPtr node, leaders;
};

// Fills in the stages of an allreduce: a reduce within the node, an allreduce between the leaders,
// and a bcast within the node. `node` or `leaders` is null if this rank has no part in that level.
void plan_allreduce(Stages& stages, const Collective& c, Transport* node, Transport* leaders) {
  stages.results = as_single_rows(c.leaves, 1);
  const auto part = [&](Kind kind, std::span<const Leaf> leaves) {
    return Collective{.kind = kind, .call = c.call, .leaves = leaves};
  };
  stages.list = {{{node, part(Kind::kReduce, c.leaves)},
                  {leaders, part(Kind::kAllreduce, node ? stages.results : c.leaves)},
                  {node, part(Kind::kBcast, stages.results)}}};
}

// Returns whether a kernel is not commutative. Such a kernel cannot be applied node by node,
// because the ranks of a node need not be consecutive.
bool needs_rank_order(const Collective& c) {
  return std::ranges::any_of(c.leaves,
                             [](const Leaf& l) { return l.kernel && !l.kernel->commutative; });
}

class TwoLevel : public Transport {
 public:
  TwoLevel(Group group, Placement placement)
      : rank_(group.rank),
        placement_(std::move(placement)),
        between_(Level::between(group, placement_)),
        flat_(make_packed_mpi(group)) {
    const Level within = Level::within(group, placement_);
    if (within.members.size > 1) node_ = make_shm(within.members, placement_.local_members());
    if (placement_.is_leader) leaders_ = make_packed_mpi(between_.members);
    usable = mpi::all_agree(group.comm, node_ || within.members.size == 1);
    // Non-blocking stages need the progress thread. Without it, a later stage might never
    // begin while its rank is blocked inside MPI.
    if (mpi::all_agree(group.comm, mpi::constants.thread_multiple &&
                                       StartedLevels::count < StartedLevels::kMaxInstances))
      started_ = std::make_shared<StartedLevels>(group, placement_);
  }

  // False on all ranks if any node could not get its shared memory.
  bool usable;

  TransportKind kind() const override { return TransportKind::kTwoLevel; }

  WorkPtr start(const Collective& c) override {
    if (!started_ || c.kind != Kind::kAllreduce || needs_rank_order(c)) return flat_->start(c);
    auto stages = std::make_unique<Stages>();
    plan_allreduce(*stages, c, started_->node.get(), started_->leaders.get());
    return started_->start(std::move(stages));
  }

  void run(const Collective& c) override {
    // A collective that needs rank order takes the default branch, as a scan does.
    switch (needs_rank_order(c) ? Kind::kScan : c.kind) {
      case Kind::kBarrier:
        within(c, Kind::kBarrier);
        between(c, Kind::kBarrier);
        return within(c, Kind::kBarrier);
      case Kind::kAllreduce: {
        Stages stages;
        plan_allreduce(stages, c, node_.get(), leaders_.get());
        return stages.run();
      }
      case Kind::kReduce:
        within(c, Kind::kReduce);
        between(c, Kind::kReduce, placement_.node_of[c.root]);
        if (is_local(c.root) && placement_.local_rank_of[c.root] != 0) within(c, Kind::kBcast);
        return;
      case Kind::kBcast:
        if (is_local(c.root)) within(c, Kind::kBcast, placement_.local_rank_of[c.root]);
        between(c, Kind::kBcast, placement_.node_of[c.root]);
        if (!is_local(c.root)) within(c, Kind::kBcast);
        return;
      case Kind::kAllgather:
        return allgather(c);
      case Kind::kReduceScatter:
        return reduce_scatter(c);
      // These collectives gain nothing from combining within a node, so they run on flat MPI. The
      // barrier compares the calls of the local ranks.
      default:
        within(c.with({}), Kind::kBarrier);
        return flat_->run(c);
    }
  }

 private:
  bool is_local(int rank) const { return placement_.node_of[rank] == placement_.own_node; }

  // Runs an in-place collective of another kind on the leaves of `c`, unless `level` is null.
  static void on(const TransportPtr& level, const Collective& c, Kind kind, int root) {
    if (level) level->run({.kind = kind, .call = c.call, .leaves = c.leaves, .root = root});
  }
  void within(const Collective& c, Kind kind, int root = 0) { on(node_, c, kind, root); }
  void between(const Collective& c, Kind kind, int root = 0) { on(leaders_, c, kind, root); }

  // Runs a gather or scatter within the node, with the leader as the root.
  void move_within(Collective c, Kind kind, std::span<const Rows> sent,
                   std::span<const Rows> received) {
    c.kind = kind;
    c.sent = sent;
    c.received = received;
    if (node_) return node_->run(c);
    for (const Leaf& l : c.leaves) {
      copy_bytes(l.out + received[0].first * l.row_bytes, l.in + sent[0].first * l.row_bytes,
                 sent[0].count * l.row_bytes);
    }
  }

  // Gathers to each leader, allgathers between the leaders, and broadcasts within each node.
  void allgather(const Collective& c) {
    const std::size_t local_size = placement_.local_members().size();
    std::vector<Rows> sent(local_size), received(local_size);
    sent[0] = c.sent[rank_];
    std::size_t node_rows = 0;
    for (std::size_t i = 0; placement_.is_leader && i < local_size; ++i) {
      received[i] = {node_rows, c.received[placement_.local_members()[i]].count};
      node_rows += received[i].count;
    }
    const Scratch own(c.leaves, node_rows);
    move_within(c.with(own.leaves), Kind::kGather, sent, received);
    if (placement_.is_leader) gather_nodes(c, own, node_rows);
    within(c.with(as_single_rows(c.leaves, c.out_rows)), Kind::kBcast);
  }

  // Allgathers the nodes' rows between the leaders, into the output of `c`.
  void gather_nodes(const Collective& c, const Scratch& own, std::size_t node_rows) {
    Scratch all(c.leaves, c.out_rows);
    for (std::size_t i = 0; i < all.leaves.size(); ++i) all.leaves[i].in = own.leaves[i].out;
    const std::vector<Rows> sent(placement_.members.size(), {0, node_rows});
    std::vector<Rows> received;
    std::size_t rows = 0, longest = 0;
    for (const std::vector<int>& members : placement_.members) {
      const std::size_t first = rows;
      for (const int member : members) rows += c.received[member].count;
      received.push_back({first, rows - first});
      longest = std::max(longest, rows - first);
    }
    leaders_->run({.kind = Kind::kAllgather,
                   .call = c.call,
                   .leaves = all.leaves,
                   .in_rows = node_rows,
                   .out_rows = rows,
                   .sent = sent,
                   .received = received,
                   .longest = longest,
                   .ragged = true});

    // The rows arrived in node order. Copy them to the output in rank order.
    for (std::size_t i = 0; i < all.leaves.size(); ++i) {
      const Leaf& leaf = c.leaves[i];
      const std::byte* from = all.leaves[i].out;
      for (const std::vector<int>& members : placement_.members) {
        for (const int member : members) {
          const auto [first, count] = c.received[member];
          copy_bytes(leaf.out + first * leaf.row_bytes, from, count * leaf.row_bytes);
          from += count * leaf.row_bytes;
        }
      }
    }
  }

  // Sorts the rows by destination node and reduces them within each node. The leaders then run a
  // reduce-scatter, so that each node receives only its own rows, and scatter those to their ranks.
  void reduce_scatter(const Collective& c) {
    Scratch sums(c.leaves, c.in_rows);
    std::vector<Rows> shares;
    std::size_t row = 0, longest = 0;
    for (const std::vector<int>& members : placement_.members) {
      shares.push_back({row, members.size()});
      longest = std::max(longest, members.size());
      for (const int member : members) {
        for (const Leaf& l : sums.leaves)
          copy_bytes(l.out + row * l.row_bytes, l.in + member * l.row_bytes, l.row_bytes);
        ++row;
      }
    }
    within(c.with(as_single_rows(sums.leaves, c.in_rows)), Kind::kReduce);

    const std::size_t own_rows = placement_.is_leader ? placement_.local_members().size() : 0;
    Scratch own(c.leaves, own_rows);
    std::vector<Leaf> scattered(c.leaves.begin(), c.leaves.end());
    for (std::size_t i = 0; i < scattered.size(); ++i) {
      own.leaves[i].in = sums.leaves[i].out;
      scattered[i].in = own.leaves[i].out;
    }
    if (placement_.is_leader) {
      leaders_->run({.kind = Kind::kReduceScatter,
                     .call = c.call,
                     .leaves = own.leaves,
                     .in_rows = c.in_rows,
                     .out_rows = own_rows,
                     .sent = shares,
                     .longest = longest,
                     .ragged = longest * shares.size() != c.in_rows});
    }

    std::vector<Rows> sent(placement_.local_members().size()), received(sent.size());
    for (std::size_t i = 0; i < own_rows; ++i) sent[i] = {i, 1};
    received[0].count = 1;
    move_within(c.with(scattered), Kind::kScatter, sent, received);
  }

  int rank_;
  Placement placement_;
  Level between_;
  TransportPtr flat_;
  TransportPtr node_;     // Null if this rank is alone on its node.
  TransportPtr leaders_;  // Null unless this rank is a leader.
  std::shared_ptr<StartedLevels> started_;
};

}  // namespace

TransportPtr make_two_level(Group group, const std::vector<int>& nodes) {
  auto transport = std::make_unique<TwoLevel>(group, Placement(nodes, group.rank));
  return transport->usable ? std::move(transport) : nullptr;
}

}  // namespace mpijax
