// The handlers of the blocking collectives. Each decodes its frame into a Collective and runs it.
#include <algorithm>

#include "handlers/checks.h"
#include "handlers/operations.h"

namespace mpijax::operations {
namespace {

// Returns an option that must be a rank of the communicator. Pass `lowest` to allow kNoRank.
int rank_option(const Frame& frame, std::string_view option, int lowest = 0) {
  const std::int64_t rank = frame.option(option);
  require(lowest <= rank && rank < frame.comm.group.size, "a rank of the communicator");
  return static_cast<int>(rank);
}

// Builds a collective that treats each array as a single row. For an in-place collective, this
// first copies each operand to its result.
Collective on_arrays(const Frame& frame, Kind kind) {
  const bool reduces = kind != Kind::kBcast && kind != Kind::kShift;
  std::vector<Leaf>& leaves = frame.comm.scratch.leaves;
  leaves.clear();
  for (std::size_t i = 0; i < frame.num_results(); ++i) {
    const Array in = frame.arg(i), out = frame.result(i);
    require(in.bytes == out.bytes, "results as large as the operands");
    if (in_place(kind) && in.data != out.data) frame.device.copy(out.data, in.data, in.bytes);
    leaves.push_back({in_place(kind) ? out.data : in.data, out.data, in.bytes,
                      reduces ? frame.kernel(i, in, in.bytes) : nullptr});
  }
  return {.kind = kind, .call = &frame.call, .leaves = leaves};
}

// Builds a collective that moves rows of the first axis. This rank sends `sent(p)` rows to peer p
// and receives `received(p)` rows from it. The peers' rows are consecutive, except that a gather or
// allgather sends the same rows to every peer.
template <class Sent, class Received>
Collective on_rows(const Frame& frame, Kind kind, std::size_t num_leaves, Sent sent,
                   Received received) {
  auto& scratch = frame.comm.scratch;
  const int size = frame.comm.group.size;
  const bool same_rows = kind == Kind::kAllgather || kind == Kind::kGather;
  Collective c{.kind = kind, .call = &frame.call, .in_rows = 0, .out_rows = 0};
  scratch.sent.resize(size);
  scratch.received.resize(size);
  for (int peer = 0; peer < size; ++peer) {
    const Rows out{same_rows ? 0 : c.in_rows, sent(peer)}, in{c.out_rows, received(peer)};
    scratch.sent[peer] = out;
    scratch.received[peer] = in;
    c.in_rows = std::max(c.in_rows, out.first + out.count);
    c.out_rows += in.count;
  }
  scratch.leaves.clear();
  for (std::size_t i = 0; i < num_leaves; ++i) {
    const Array in = frame.arg(i), out = frame.result(i);
    const std::size_t row_bytes = in.row_bytes();
    require(in.rows() >= c.in_rows && out.rows() >= c.out_rows && out.row_bytes() == row_bytes,
            "arrays that hold the counted rows");
    const bool reduces = kind == Kind::kReduceScatter;
    scratch.leaves.push_back(
        {in.data, out.data, row_bytes, reduces ? frame.kernel(i, in, row_bytes) : nullptr});
  }
  c.leaves = scratch.leaves;
  c.sent = scratch.sent;
  c.received = scratch.received;
  return c;
}

// Runs an allgather, gather, scatter or alltoall. The option "counts" holds each rank's number of
// rows. Without that option, each rank has one row.
void run_with_counts(const Frame& frame, Kind kind) {
  const int rank = frame.comm.group.rank, root = rank_option(frame, "root");
  const auto counts = frame.option<Integers>("counts");
  require(counts.size() == 0 ||
              (std::ssize(counts) == frame.comm.group.size && std::ranges::min(counts) >= 0),
          "a count for each rank");
  const auto rows_of = [&](int owner) -> std::size_t {
    return counts.size() == 0 ? 1 : counts[owner];
  };
  const auto rows = [&](int from, int to) -> std::size_t {
    if (kind == Kind::kScatter) return from == root ? rows_of(to) : 0;
    return kind != Kind::kGather || to == root ? rows_of(from) : 0;
  };
  Collective c = on_rows(
      frame, kind, frame.num_results(), [&](int peer) { return rows(rank, peer); },
      [&](int peer) { return rows(peer, rank); });
  c.root = root;
  c.ragged = counts.size() != 0;
  if (c.ragged) c.longest = std::ranges::max(counts);
  frame.run(c);
}

void zero_results(const Frame& frame) {
  for (std::size_t i = 0; i < frame.num_results(); ++i) frame.zero(frame.result(i).span());
}

// The row counts of an alltoallv. The constructor exchanges the counts between the ranks, and
// throws on all ranks if any rank has invalid counts or too little capacity.
struct AlltoallvCounts {
  AlltoallvCounts(const Frame& frame, std::size_t num_leaves);
  std::vector<std::int64_t> sent, received;
  std::size_t longest;
};

AlltoallvCounts::AlltoallvCounts(const Frame& frame, std::size_t num_leaves)
    : sent(frame.integers(frame.arg(num_leaves))), received(sent.size()) {
  const int rank = frame.comm.group.rank, size = frame.comm.group.size;
  require(std::ssize(sent) == size && num_leaves > 0, "an array, and a count for each rank");
  auto unsent = static_cast<std::int64_t>(frame.arg(0).rows());
  const bool valid =
      std::ranges::all_of(sent, [&](auto n) { return n >= 0 && (unsent -= n) >= 0; });
  if (!valid) std::ranges::fill(sent, 0);

  const auto bytes_of = [](auto& values) {
    return reinterpret_cast<std::byte*>(std::data(values));
  };
  std::vector<Rows> blocks(size);
  for (std::size_t peer = 0; peer < blocks.size(); ++peer) blocks[peer] = {peer, 1};
  const Leaf leaf{bytes_of(sent), bytes_of(received), sizeof(std::int64_t)};
  frame.comm.run({.kind = Kind::kAlltoall,
                  .call = &frame.call,
                  .leaves = {&leaf, 1},
                  .in_rows = blocks.size(),
                  .out_rows = blocks.size(),
                  .sent = blocks,
                  .received = blocks});

  std::int64_t needed = 0;
  for (const std::int64_t count : received) needed += count;
  const bool fits = needed <= static_cast<std::int64_t>(frame.result(0).rows());
  // One maximum finds the longest block, a rank with invalid counts, and a rank that lacks
  // capacity. The last entry encodes both the needed rows and the rank. -1 means no such rank.
  std::int64_t maxima[] = {std::ranges::max(sent), valid ? -1 : rank,
                           fits ? -1 : needed * size + rank};
  frame.maximise(maxima);
  longest = maxima[0];
  if (maxima[1] >= 0) {
    throw RecoverableError("the send_counts of rank ", maxima[1],
                           " are negative, or add up to more rows than its x has");
  }
  if (maxima[2] >= 0) {
    throw RecoverableError(
        "rank ", maxima[2] % size, " would receive ", maxima[2] / size,
        " rows, more than its capacity; pass a larger capacity. Nothing was sent.");
  }
}

}  // namespace

void barrier(const Frame& frame) { frame.run({.kind = Kind::kBarrier, .call = &frame.call}); }

void allreduce(const Frame& frame) {
  const Collective c = on_arrays(frame, Kind::kAllreduce);
  frame.run(c);
  if (frame.has_options()) checks::check_now(frame, c.leaves);
}

// Runs the checks for an allreduce whose records XLA has merged on the GPU stream. This handler
// does not communicate.
void verify(const Frame& frame) {
  const Collective c = on_arrays(frame, Kind::kAllreduce);
  (frame.device.is_gpu() ? checks::check_later : checks::check_now)(frame, c.leaves);
}

void reduce(const Frame& frame) {
  Collective c = on_arrays(frame, Kind::kReduce);
  c.root = rank_option(frame, "root");
  frame.run(c);
  if (frame.comm.group.rank != c.root) zero_results(frame);
}

void scan(const Frame& frame) {
  Collective c = on_arrays(frame, Kind::kScan);
  c.exclusive = frame.option("exclusive");
  c.reverse = frame.option("reverse");
  frame.run(c);
  const Group& group = frame.comm.group;
  if (c.exclusive && group.rank == (c.reverse ? group.size - 1 : 0)) zero_results(frame);
}

void bcast(const Frame& frame) {
  Collective c = on_arrays(frame, Kind::kBcast);
  c.root = rank_option(frame, "root");
  frame.run(c);
}

void shift(const Frame& frame) {
  Collective c = on_arrays(frame, Kind::kShift);
  c.dest = rank_option(frame, "dest", kNoRank);
  c.source = rank_option(frame, "source", kNoRank);
  auto& scratch = frame.comm.scratch;
  scratch.sent.assign(frame.comm.group.size, {});
  scratch.received.assign(frame.comm.group.size, {});
  if (c.dest != kNoRank) scratch.sent[c.dest].count = 1;
  if (c.source != kNoRank) scratch.received[c.source].count = 1;
  c.sent = scratch.sent;
  c.received = scratch.received;
  frame.run(c);
  if (c.source == kNoRank) zero_results(frame);
}

void reduce_scatter(const Frame& frame) {
  frame.run(on_rows(
      frame, Kind::kReduceScatter, frame.num_results(), [](int) { return std::size_t{1}; },
      [](int peer) { return std::size_t{peer == 0}; }));
}

void allgather(const Frame& frame) { run_with_counts(frame, Kind::kAllgather); }
void gather(const Frame& frame) { run_with_counts(frame, Kind::kGather); }
void scatter(const Frame& frame) { run_with_counts(frame, Kind::kScatter); }
void alltoall(const Frame& frame) { run_with_counts(frame, Kind::kAlltoall); }

// The send counts follow the leaves in the operands, and the receive counts follow the leaves in
// the results. Result rows beyond the received rows are zeroed.
void alltoallv(const Frame& frame) {
  require(frame.num_results() > 0, "a result for the counts");
  const std::size_t num_leaves = frame.num_results() - 1;
  const AlltoallvCounts counts(frame, num_leaves);
  Collective c = on_rows(
      frame, Kind::kAlltoall, num_leaves,
      [&](int peer) -> std::size_t { return counts.sent[peer]; },
      [&](int peer) -> std::size_t { return counts.received[peer]; });
  c.ragged = true;
  c.longest = counts.longest;
  frame.run(c);
  for (std::size_t i = 0; i < num_leaves; ++i) {
    const Array result = frame.result(i);
    const std::size_t filled = c.out_rows * result.row_bytes();
    frame.zero({result.data + filled, result.bytes - filled});
  }
  frame.set_integers(frame.result(num_leaves), counts.received);
}

}  // namespace mpijax::operations
