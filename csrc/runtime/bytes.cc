// Gathers byte strings of different lengths, such as pickles. The gather runs as an ordinary
// gatherv or allgatherv, in which each byte counts as one row.
#include "runtime/bytes.h"

#include <algorithm>

#include "runtime/run_call.h"

namespace mpijax {

void gather_bytes(Communicator& comm, const Call& call, Span own, Span all,
                  std::span<const std::size_t> counts, int root) {
  const int rank = comm.group.rank, size = comm.group.size;
  if (std::ssize(counts) != size || counts[rank] != own.bytes || root < kNoRank || root >= size)
    throw RecoverableError("malformed call: the root is no rank, or the byte counts are wrong");
  std::vector<Rows> sent(size), received(size);
  std::size_t total = 0;
  for (int peer = 0; peer < size; ++peer) {
    if (root == kNoRank || root == peer) sent[peer] = {0, own.bytes};
    if (root == kNoRank || root == rank) received[peer] = {total, counts[peer]};
    total += received[peer].count;
  }
  if (total != all.bytes)
    throw RecoverableError(
        "malformed call: expected an output buffer as large as the gathered bytes");

  const auto largest = std::ranges::max_element(counts);
  const Usage usage{std::max(own.bytes, total), comm.route_name()};
  run_call(comm, call, usage, [&] {
    if (root == kNoRank && *largest == total) {  // Only one rank has data, so broadcast it.
      copy_bytes(all.data, own.data, own.bytes);
      const Leaf whole{all.data, all.data, total};
      const auto owner = static_cast<int>(largest - counts.begin());
      comm.run({.kind = Kind::kBcast, .call = &call, .leaves = {&whole, 1}, .root = owner});
      return;
    }
    const Leaf leaf{own.data, all.data, 1};
    comm.run({.kind = root == kNoRank ? Kind::kAllgather : Kind::kGather,
              .call = &call,
              .leaves = {&leaf, 1},
              .in_rows = own.bytes,
              .out_rows = total,
              .root = std::max(root, 0),
              .sent = sent,
              .received = received,
              .longest = *largest,
              .ragged = true});
  });
}

}  // namespace mpijax
