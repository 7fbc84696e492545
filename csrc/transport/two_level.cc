// Across nodes: combine within each node through shared memory, cross the network once per node
// from its first rank, and fan out again. Ranks may be placed on the nodes in any way.
#include <algorithm>
#include <atomic>
#include <map>

#include "base/buffer.h"
#include "mpi/api.h"
#include "transport/stages.h"
#include "transport/transports.h"

namespace mpijax {
namespace {

struct Placement {
  Placement(const std::vector<int>& labels, int rank) {
    std::map<int, int> numbers;  // in the order of the nodes' first ranks
    for (const int label : labels) {
      const int node = numbers.try_emplace(label, numbers.size()).first->second;
      members.resize(numbers.size());
      local_rank_of.push_back(static_cast<int>(members[node].size()));
      members[node].push_back(static_cast<int>(node_of.size()));
      node_of.push_back(node);
    }
    own_node = node_of[rank];
    leads = local_rank_of[rank] == 0;
  }
  const std::vector<int>& neighbours() const { return members[own_node]; }

  std::vector<int> node_of, local_rank_of;  // by rank
  std::vector<std::vector<int>> members;    // by node
  int own_node;
  bool leads;
};

// The leaves of a collective, moved to memory of their own.
struct Scratch {
  Scratch(std::span<const Leaf> like, std::size_t rows) : leaves(like.begin(), like.end()) {
    for (Leaf& leaf : leaves)
      leaf.out = buffers.emplace_back(allocate(rows * leaf.row_bytes)).get();
  }
  std::vector<Leaf> leaves;
  std::vector<Buffer> buffers;
};

// Leaves that take all `rows` of `out` as one.
std::vector<Leaf> whole(std::span<const Leaf> leaves, std::size_t rows) {
  std::vector<Leaf> joined;
  for (const Leaf& leaf : leaves)
    joined.push_back({leaf.out, leaf.out, rows * leaf.row_bytes, leaf.kernel});
  return joined;
}

// Each level has an MPI communicator of its own, of which there are few.
struct Level {
  Level(Group group, int color, int rank, std::size_t size)
      : comm(group.comm, color, group.rank), members{comm.get(), rank, static_cast<int>(size)} {}

  static Level within(Group group, const Placement& at) {
    return {group, at.own_node, at.local_rank_of[group.rank], at.neighbours().size()};
  }
  static Level between(Group group, const Placement& at) {
    return {group, at.leads ? 0 : mpi::constants.undefined, at.own_node, at.members.size()};
  }

  const mpi::OwnedComm comm;
  const Group members;
};

// The levels once more, for started calls. Within a node these go through MPI, which need not wait.
struct StartedLevels : StageQueue {
  static constexpr int kMost = 64;  // the other communicators start their calls in one level
  static inline std::atomic<int> count{0};

  StartedLevels(Group group, const Placement& at)
      : within(Level::within(group, at)), between(Level::between(group, at)) {
    if (within.members.size > 1) node = make_packed_mpi(within.members);
    if (at.leads) leaders = make_packed_mpi(between.members);
    ++count;
  }
  ~StartedLevels() { --count; }

  const Level within, between;
  TransportPtr node, leaders;
};

void plan_allreduce(Stages& stages, const Collective& c, Transport* node, Transport* leaders) {
  stages.results = whole(c.leaves, 1);
  const auto part = [&](Kind kind, std::span<const Leaf> leaves) {
    return Collective{.kind = kind, .call = c.call, .leaves = leaves};
  };
  stages.list = {{{node, part(Kind::kReduce, c.leaves)},
                  {leaders, part(Kind::kAllreduce, node ? stages.results : c.leaves)},
                  {node, part(Kind::kBcast, stages.results)}}};
}

// The nodes' ranks need not be consecutive, so some kernels cannot be applied node by node.
bool needs_rank_order(const Collective& c) {
  return std::ranges::any_of(c.leaves,
                             [](const Leaf& l) { return l.kernel && !l.kernel->commutative; });
}

class TwoLevel : public Transport {
 public:
  TwoLevel(Group group, Placement placement)
      : rank_(group.rank),
        at_(std::move(placement)),
        between_(Level::between(group, at_)),
        flat_(make_packed_mpi(group)) {
    const Level within = Level::within(group, at_);
    if (within.members.size > 1) node_ = make_shm(within.members, at_.neighbours());
    if (at_.leads) leaders_ = make_packed_mpi(between_.members);
    usable = mpi::all_agree(group.comm, node_ || within.members.size == 1);
    // Without the progress thread, a later stage might never begin while its rank waits inside MPI.
    if (mpi::all_agree(group.comm,
                       mpi::constants.takes_threads && StartedLevels::count < StartedLevels::kMost))
      started_ = std::make_shared<StartedLevels>(group, at_);
  }

  bool usable;

  TransportKind kind() const override { return TransportKind::kTwoLevel; }

  WorkPtr start(const Collective& c) override {
    if (!started_ || c.kind != Kind::kAllreduce || needs_rank_order(c)) return flat_->start(c);
    auto stages = std::make_unique<Stages>();
    plan_allreduce(*stages, c, started_->node.get(), started_->leaders.get());
    return started_->start(std::move(stages));
  }

  void run(const Collective& c) override {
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
        between(c, Kind::kReduce, at_.node_of[c.root]);
        if (is_here(c.root) && at_.local_rank_of[c.root] != 0) within(c, Kind::kBcast);
        return;
      case Kind::kBcast:
        if (is_here(c.root)) within(c, Kind::kBcast, at_.local_rank_of[c.root]);
        between(c, Kind::kBcast, at_.node_of[c.root]);
        if (!is_here(c.root)) within(c, Kind::kBcast);
        return;
      case Kind::kAllgather:
        return allgather(c);
      case Kind::kReduceScatter:
        return reduce_scatter(c);
      default:  // a node has nothing to combine; the barrier compares the calls
        within(c.with({}), Kind::kBarrier);
        return flat_->run(c);
    }
  }

 private:
  bool is_here(int rank) const { return at_.node_of[rank] == at_.own_node; }

  static void on(const TransportPtr& level, const Collective& c, Kind kind, int root) {
    if (level) level->run({.kind = kind, .call = c.call, .leaves = c.leaves, .root = root});
  }
  void within(const Collective& c, Kind kind, int root = 0) { on(node_, c, kind, root); }
  void between(const Collective& c, Kind kind, int root = 0) { on(leaders_, c, kind, root); }

  // A gather or scatter within the node, whose first rank is the root.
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

  void allgather(const Collective& c) {
    const std::size_t local_size = at_.neighbours().size();
    std::vector<Rows> sent(local_size), received(local_size);
    sent[0] = c.sent[rank_];
    std::size_t node_rows = 0;
    for (std::size_t i = 0; at_.leads && i < local_size; ++i) {
      received[i] = {node_rows, c.received[at_.neighbours()[i]].count};
      node_rows += received[i].count;
    }
    const Scratch own(c.leaves, node_rows);
    move_within(c.with(own.leaves), Kind::kGather, sent, received);
    if (at_.leads) gather_nodes(c, own, node_rows);
    within(c.with(whole(c.leaves, c.out_rows)), Kind::kBcast);
  }

  void gather_nodes(const Collective& c, const Scratch& own, std::size_t node_rows) {
    Scratch all(c.leaves, c.out_rows);
    for (std::size_t i = 0; i < all.leaves.size(); ++i) all.leaves[i].in = own.leaves[i].out;
    const std::vector<Rows> sent(at_.members.size(), {0, node_rows});
    std::vector<Rows> received;
    std::size_t rows = 0, longest = 0;
    for (const std::vector<int>& members : at_.members) {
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

    // The rows arrived in the order of the nodes, and belong in the order of the ranks.
    for (std::size_t i = 0; i < all.leaves.size(); ++i) {
      const Leaf& leaf = c.leaves[i];
      const std::byte* from = all.leaves[i].out;
      for (const std::vector<int>& members : at_.members) {
        for (const int member : members) {
          const auto [first, count] = c.received[member];
          copy_bytes(leaf.out + first * leaf.row_bytes, from, count * leaf.row_bytes);
          from += count * leaf.row_bytes;
        }
      }
    }
  }

  // Each node sums all rows, in the order of the nodes, and sends the others only their own.
  void reduce_scatter(const Collective& c) {
    Scratch sums(c.leaves, c.in_rows);
    std::vector<Rows> shares;
    std::size_t row = 0, longest = 0;
    for (const std::vector<int>& members : at_.members) {
      shares.push_back({row, members.size()});
      longest = std::max(longest, members.size());
      for (const int member : members) {
        for (const Leaf& l : sums.leaves)
          copy_bytes(l.out + row * l.row_bytes, l.in + member * l.row_bytes, l.row_bytes);
        ++row;
      }
    }
    within(c.with(whole(sums.leaves, c.in_rows)), Kind::kReduce);

    const std::size_t own_rows = at_.leads ? at_.neighbours().size() : 0;
    Scratch own(c.leaves, own_rows);
    std::vector<Leaf> scattered(c.leaves.begin(), c.leaves.end());
    for (std::size_t i = 0; i < scattered.size(); ++i) {
      own.leaves[i].in = sums.leaves[i].out;
      scattered[i].in = own.leaves[i].out;
    }
    if (at_.leads) {
      leaders_->run({.kind = Kind::kReduceScatter,
                     .call = c.call,
                     .leaves = own.leaves,
                     .in_rows = c.in_rows,
                     .out_rows = own_rows,
                     .sent = shares,
                     .longest = longest,
                     .ragged = longest * shares.size() != c.in_rows});
    }

    std::vector<Rows> sent(at_.neighbours().size()), received(sent.size());
    for (std::size_t i = 0; i < own_rows; ++i) sent[i] = {i, 1};
    received[0].count = 1;
    move_within(c.with(scattered), Kind::kScatter, sent, received);
  }

  int rank_;
  Placement at_;
  Level between_;
  TransportPtr flat_;
  TransportPtr node_;     // null for a rank alone on its node
  TransportPtr leaders_;  // null unless this rank is its node's first
  std::shared_ptr<StartedLevels> started_;
};

}  // namespace

TransportPtr make_two_level(Group group, const std::vector<int>& nodes) {
  auto transport = std::make_unique<TwoLevel>(group, Placement(nodes, group.rank));
  return transport->usable ? std::move(transport) : nullptr;
}

}  // namespace mpijax
