#include "shm/collectives.h"

#include <algorithm>

#include "base/buffer.h"
#include "reduce/kernel.h"

namespace mpijax::shm {
namespace {

// Up to this many bytes from all ranks together, reading them all beats a second step.
constexpr std::size_t kDirectBytes = 16 << 10;

// How many blocks of ranks one level joins.
constexpr int kRadix = 16;

// A block of `rows` rows is sent as one stream, leaf after leaf. Calls visit(leaf, position in the
// leaf's block, position in the window, bytes) for the window [start, start + bytes) of it.
template <class Visit>
void for_each_part(std::span<const Leaf> leaves, std::size_t rows, std::size_t start,
                   std::size_t bytes, Visit visit) {
  std::size_t leaf_start = 0;
  for (const Leaf& leaf : leaves) {
    const std::size_t leaf_end = leaf_start + rows * leaf.row_bytes;
    const std::size_t from = std::max(start, leaf_start), to = std::min(start + bytes, leaf_end);
    if (from < to) visit(leaf, from - leaf_start, from - start, to - from);
    if (leaf_end >= start + bytes) return;
    leaf_start = leaf_end;
  }
}

}  // namespace

void Collectives::run(const Collective& c) {
  const std::size_t size = steps_.size();
  switch (c.kind) {
    case Kind::kBarrier:
      steps_.begin(0);
      return steps_.meet(*c.call);
    case Kind::kAllreduce:
    case Kind::kReduce:
    case Kind::kScan:
      return for_each_batch(c, Steps::kCapacity, [&](std::size_t bytes) {
        // A share takes a cache line or more from every rank, and a level the whole from a few.
        if (size > Steps::kFlatSize && (c.kind == Kind::kScan || bytes * kRadix <= 64 * size))
          return reduce_in_levels(c, bytes);
        const bool direct = size == 2 || c.kind == Kind::kScan ||
                            (size <= Steps::kFlatSize && bytes * size <= kDirectBytes);
        direct ? reduce_directly(c, bytes) : reduce_in_shares(c, bytes);
      });
    case Kind::kReduceScatter:
      return for_each_batch(c, Steps::kCapacity / (size - 1) / 8 * 8,
                            [&](std::size_t bytes) { reduce_scatter(c, round_up(bytes, 8)); });
    default:
      return move(c);
  }
}

// Fills batch_ with as much of the leaves as fits, and calls reduce(bytes in the batch), until
// nothing is left.
template <class Reduce>
void Collectives::for_each_batch(const Collective& c, std::size_t capacity, Reduce reduce) {
  std::size_t used = 0;
  batch_.clear();
  for (const Leaf& leaf : c.leaves) {
    for (std::size_t start = 0; start < leaf.row_bytes;) {
      std::size_t bytes = leaf.row_bytes - start;
      const std::size_t offset = std::min(round_up(used, bytes < 256 ? 8 : 64), capacity);
      const bool full = bytes > capacity - offset;
      if (full) bytes = (capacity - offset) / leaf.kernel->width * leaf.kernel->width;
      if (bytes != 0) {
        batch_.push_back({&leaf, start, bytes, offset});
        used = offset + bytes;
        start += bytes;
      }
      if (full) {
        reduce(used);
        batch_.clear();
        used = 0;
      }
    }
  }
  reduce(used);
}

// Cuts the batch into one share per rank, at element boundaries, and visits the runs of one.
template <class Visit>
void Collectives::for_each_share(int rank, std::size_t batch_bytes, Visit visit) const {
  const std::size_t share = round_up((batch_bytes + steps_.size() - 1) / steps_.size(), 64);
  const std::size_t low = rank * share, high = low + share;
  auto run = std::partition_point(batch_.begin(), batch_.end(),
                                  [&](const Run& r) { return r.offset + r.bytes <= low; });
  for (; run != batch_.end() && run->offset < high; ++run) {
    const auto cut = [&](std::size_t at) {
      const std::size_t inside =
          std::clamp(at, run->offset, run->offset + run->bytes) - run->offset;
      return round_up(inside, run->leaf->kernel->width);
    };
    const std::size_t from = cut(low), to = cut(high);
    if (from < to) visit(Run{run->leaf, run->start + from, to - from, run->offset + from});
  }
}

// Folds the run over ranks first to last. This rank's own part comes from `own`, not from its slot.
void Collectives::fold(const Run& run, std::byte* out, const std::byte* own, int first, int last) {
  for (int peer = first; peer <= last; ++peer) {
    sources_[peer] = peer == steps_.rank() ? own : steps_.from(peer) + run.offset;
  }
  const Kernel& kernel = *run.leaf->kernel;
  kernel.fold(out, &sources_[first], last - first + 1, run.bytes / kernel.width);
}

void Collectives::reduce_directly(const Collective& c, std::size_t bytes) {
  const int rank = steps_.rank();
  std::byte* const slot = steps_.begin(bytes);
  if (c.kind != Kind::kReduce || rank != c.root) {
    for (const Run& run : batch_)
      copy_bytes(slot + run.offset, run.leaf->in + run.start, run.bytes);
  }
  steps_.meet(*c.call);

  int first = 0, last = steps_.size() - 1;
  if (c.kind == Kind::kScan && c.reverse) first = rank + c.exclusive;
  if (c.kind == Kind::kScan && !c.reverse) last = rank - c.exclusive;
  if (first > last || (c.kind == Kind::kReduce && rank != c.root)) return;
  for (const Run& run : batch_) {
    fold(run, run.leaf->out + run.start, run.leaf->in + run.start, first, last);
  }
}

// Each rank folds one share and hands it back to the others in their own slots. Its work does not
// grow with the node, and each cache line moves between two cores only.
void Collectives::reduce_in_shares(const Collective& c, std::size_t bytes) {
  const int rank = steps_.rank(), size = steps_.size();
  const auto wants_result = [&](int peer) { return c.kind != Kind::kReduce || peer == c.root; };
  const auto for_others_shares = [&](auto visit) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) for_each_share(peer, bytes, visit);
    }
  };
  std::byte* const slot = steps_.begin(bytes);
  for_others_shares(
      [&](const Run& run) { copy_bytes(slot + run.offset, run.leaf->in + run.start, run.bytes); });
  steps_.meet(*c.call);

  for_each_share(rank, bytes, [&](const Run& run) {
    std::byte* const result = run.leaf->out + run.start;
    fold(run, result, run.leaf->in + run.start, 0, size - 1);
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank && wants_result(peer))
        copy_bytes(steps_.from(peer) + run.offset, result, run.bytes);
    }
  });
  steps_.begin(0);
  steps_.meet(*c.call);

  if (!wants_result(rank)) return;
  for_others_shares(
      [&](const Run& run) { copy_bytes(run.leaf->out + run.start, slot + run.offset, run.bytes); });
}

// At each level every rank holds the total of its block of consecutive ranks, and joins it with the
// totals of the blocks beside it, reading one member of each. A scan also adds the earlier blocks
// to its result.
void Collectives::reduce_in_levels(const Collective& c, std::size_t bytes) {
  const int rank = steps_.rank(), size = steps_.size();
  const bool is_scan = c.kind == Kind::kScan;
  total_.resize(std::max(total_.size(), bytes));
  for (const Run& run : batch_) {
    const std::byte* const own = run.leaf->in + run.start;
    copy_bytes(total_.data() + run.offset, own, run.bytes);
    if (own != run.leaf->out + run.start) copy_bytes(run.leaf->out + run.start, own, run.bytes);
  }
  bool has_result = !c.exclusive;
  for (int block = 1; block < size; block *= kRadix) {
    copy_bytes(steps_.begin(bytes), total_.data(), bytes);
    steps_.meet(*c.call);
    const int start = rank - rank % (block * kRadix), own = (rank - start) / block;
    const int count = std::min(kRadix, (size - start + block - 1) / block);
    const bool is_last = block * kRadix >= size;
    if (is_last && c.kind == Kind::kReduce && rank != c.root) return;
    const int first = c.reverse ? own + !has_result : 0;
    const int last = c.reverse ? count - 1 : own - !has_result;
    for (const Run& run : batch_) {
      for (int i = 0; i < count; ++i) {
        const int member = std::min(start + i * block + rank % block, size - 1);
        sources_[i] = steps_.from(member) + run.offset;
      }
      const Kernel& kernel = *run.leaf->kernel;
      const std::size_t elements = run.bytes / kernel.width;
      std::byte* const result = run.leaf->out + run.start;
      if (!is_last || !is_scan)
        kernel.fold(is_last ? result : total_.data() + run.offset, sources_.data(), count,
                    elements);
      sources_[own] = result;
      if (is_scan && first <= last)
        kernel.fold(result, &sources_[first], last - first + 1, elements);
    }
    has_result |= first <= last;
  }
}

void Collectives::reduce_scatter(const Collective& c, std::size_t bytes) {
  const int rank = steps_.rank(), size = steps_.size();
  const auto row = [](const Run& run, int to) {
    return run.leaf->in + to * run.leaf->row_bytes + run.start;
  };
  std::byte* const slot = steps_.begin(bytes * (size - 1));
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    for (const Run& run : batch_) {
      copy_bytes(slot + piece(rank, peer) * bytes + run.offset, row(run, peer), run.bytes);
    }
  }
  steps_.meet(*c.call);
  for (const Run& run : batch_) {
    for (int peer = 0; peer < size; ++peer) {
      sources_[peer] = peer == rank ? row(run, rank)
                                    : steps_.from(peer) + piece(peer, rank) * bytes + run.offset;
    }
    const Kernel& kernel = *run.leaf->kernel;
    kernel.fold(run.leaf->out + run.start, sources_.data(), size, run.bytes / kernel.width);
  }
}

// A slot holds either one block for all readers, or a piece for each.
void Collectives::move(const Collective& c) {
  const int rank = steps_.rank(), size = steps_.size();
  const bool bcast = c.kind == Kind::kBcast;
  const bool personal = c.kind == Kind::kScatter || c.kind == Kind::kAlltoall;
  const auto sent = [&](int to) { return bcast ? Rows{0, rank == c.root} : c.sent[to]; };
  const auto received = [&](int from) {
    return bcast ? Rows{0, from == c.root} : c.received[from];
  };

  const std::size_t pieces = personal ? size - 1 : 1;
  const std::size_t total = c.longest * c.row_bytes();
  const std::size_t window =
      total * pieces <= Steps::kCapacity ? total : Steps::kCapacity / pieces / 8 * 8;
  std::size_t start = 0;
  do {
    const auto transfer = [&](Rows rows, auto visit) {
      if (rows.count != 0) for_each_part(c.leaves, rows.count, start, window, visit);
    };
    std::byte* const slot = steps_.begin(window * pieces);
    for (int peer = 0; peer < size; ++peer) {
      const Rows rows = sent(peer);
      if (peer == rank || rows.count == 0) continue;
      std::byte* const to = slot + (personal ? piece(rank, peer) * window : 0);
      transfer(rows, [&](const Leaf& leaf, std::size_t at, std::size_t offset, std::size_t bytes) {
        copy_bytes(to + offset, leaf.in + rows.first * leaf.row_bytes + at, bytes);
      });
      if (!personal) break;
    }
    steps_.meet(*c.call);
    for (int distance = bcast; distance < size; ++distance) {
      const int peer = rank + distance - (rank + distance < size ? 0 : size);
      const Rows rows = received(peer);
      const std::byte* const from = steps_.from(peer) + (personal ? piece(peer, rank) * window : 0);
      transfer(rows, [&](const Leaf& leaf, std::size_t at, std::size_t offset, std::size_t bytes) {
        copy_bytes(leaf.out + rows.first * leaf.row_bytes + at,
                   peer == rank ? leaf.in + sent(rank).first * leaf.row_bytes + at : from + offset,
                   bytes);
      });
    }
    start += window;
  } while (start < total);
}

}  // namespace mpijax::shm
