// The algorithms of the shared-memory collectives. A reduction is split into batches that fit in a
// slot, and each batch is reduced directly, in shards or in levels, depending on its size and on
// the number of ranks.
#include "shm/collectives.h"

#include <algorithm>

#include "base/buffer.h"
#include "reduce/kernel.h"

namespace mpijax::shm {
namespace {

// If the batches of all ranks together have at most this many bytes, reading them all is faster
// than the second step that reduce_in_shards needs.
constexpr std::size_t kDirectBytes = 16 << 10;

// The number of blocks of ranks that one level of reduce_in_levels combines.
constexpr int kRadix = 16;

// A block of `rows` rows is sent as one stream of bytes, leaf after leaf. For each leaf that
// overlaps the window [start, start + bytes) of that stream, this function calls visit(leaf,
// position in the leaf's block, position in the window, bytes).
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
      return steps_.synchronize(*c.call);
    case Kind::kAllreduce:
    case Kind::kReduce:
    case Kind::kScan:
      return for_each_batch(c, Steps::kCapacity, [&](std::size_t bytes) {
        // On a large node, choose the algorithm that reads less. With shards, a rank reads at least
        // one cache line from every rank. With levels, a rank reads the whole batch from kRadix
        // ranks.
        if (size > Steps::kFlatSize &&
            (c.kind == Kind::kScan || bytes * kRadix <= platform::kSmallestCacheLine * size))
          return reduce_in_levels(c, bytes);
        const bool direct = size == 2 || c.kind == Kind::kScan ||
                            (size <= Steps::kFlatSize && bytes * size <= kDirectBytes);
        direct ? reduce_directly(c, bytes) : reduce_in_shards(c, bytes);
      });
    case Kind::kReduceScatter:
      return for_each_batch(c, Steps::kCapacity / (size - 1) / 8 * 8,
                            [&](std::size_t bytes) { reduce_scatter(c, round_up(bytes, 8)); });
    default:
      return move(c);
  }
}

// Splits the leaves into batches of at most `capacity` bytes. For each batch, fills batch_ and
// calls reduce(size of the batch in bytes). There is always at least one batch, which may be empty.
template <class Reduce>
void Collectives::for_each_batch(const Collective& c, std::size_t capacity, Reduce reduce) {
  std::size_t used = 0;
  batch_.clear();
  for (const Leaf& leaf : c.leaves) {
    for (std::size_t start = 0; start < leaf.row_bytes;) {
      std::size_t bytes = leaf.row_bytes - start;
      const std::size_t alignment = bytes < 256 ? 8 : platform::kSmallestCacheLine;
      const std::size_t offset = std::min(round_up(used, alignment), capacity);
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

// Splits the batch at element boundaries into one shard for each rank, and calls visit(chunk) for
// each chunk in the shard of `rank`.
template <class Visit>
void Collectives::for_each_chunk_in_shard(int rank, std::size_t batch_bytes, Visit visit) const {
  const std::size_t shard =
      round_up((batch_bytes + steps_.size() - 1) / steps_.size(), platform::kLargestCacheLine);
  const std::size_t low = rank * shard, high = low + shard;
  auto chunk = std::partition_point(batch_.begin(), batch_.end(),
                                    [&](const Chunk& r) { return r.offset + r.bytes <= low; });
  for (; chunk != batch_.end() && chunk->offset < high; ++chunk) {
    const auto cut = [&](std::size_t at) {
      const std::size_t inside =
          std::clamp(at, chunk->offset, chunk->offset + chunk->bytes) - chunk->offset;
      return round_up(inside, chunk->leaf->kernel->width);
    };
    const std::size_t from = cut(low), to = cut(high);
    if (from < to) visit(Chunk{chunk->leaf, chunk->start + from, to - from, chunk->offset + from});
  }
}

// Reduces the chunk over the ranks from `first` to `last` inclusive. This rank's operand is read
// from `own` rather than from its slot.
void Collectives::fold(const Chunk& chunk, std::byte* out, const std::byte* own, int first,
                       int last) {
  for (int peer = first; peer <= last; ++peer) {
    sources_[peer] = peer == steps_.rank() ? own : steps_.from(peer) + chunk.offset;
  }
  const Kernel& kernel = *chunk.leaf->kernel;
  kernel.fold(out, &sources_[first], last - first + 1, chunk.bytes / kernel.width);
}

// Reduces a batch in one step: each rank that needs a result reads all the operands itself.
void Collectives::reduce_directly(const Collective& c, std::size_t bytes) {
  const int rank = steps_.rank();
  std::byte* const slot = steps_.begin(bytes);
  if (c.kind != Kind::kReduce || rank != c.root) {
    for (const Chunk& chunk : batch_)
      copy_bytes(slot + chunk.offset, chunk.leaf->in + chunk.start, chunk.bytes);
  }
  steps_.synchronize(*c.call);

  int first = 0, last = steps_.size() - 1;
  if (c.kind == Kind::kScan && c.reverse) first = rank + c.exclusive;
  if (c.kind == Kind::kScan && !c.reverse) last = rank - c.exclusive;
  if (first > last || (c.kind == Kind::kReduce && rank != c.root)) return;
  for (const Chunk& chunk : batch_) {
    fold(chunk, chunk.leaf->out + chunk.start, chunk.leaf->in + chunk.start, first, last);
  }
}

// Reduces a batch in two steps, like a reduce-scatter and an allgather. Each rank reduces one shard
// and writes the result into the slots of the other ranks. A rank's work does not grow with the
// number of ranks, and each cache line moves between two cores only.
void Collectives::reduce_in_shards(const Collective& c, std::size_t bytes) {
  const int rank = steps_.rank(), size = steps_.size();
  const auto wants_result = [&](int peer) { return c.kind != Kind::kReduce || peer == c.root; };
  const auto for_other_shards = [&](auto visit) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) for_each_chunk_in_shard(peer, bytes, visit);
    }
  };
  std::byte* const slot = steps_.begin(bytes);
  for_other_shards([&](const Chunk& chunk) {
    copy_bytes(slot + chunk.offset, chunk.leaf->in + chunk.start, chunk.bytes);
  });
  steps_.synchronize(*c.call);

  for_each_chunk_in_shard(rank, bytes, [&](const Chunk& chunk) {
    std::byte* const result = chunk.leaf->out + chunk.start;
    fold(chunk, result, chunk.leaf->in + chunk.start, 0, size - 1);
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank && wants_result(peer))
        copy_bytes(steps_.from(peer) + chunk.offset, result, chunk.bytes);
    }
  });
  steps_.begin(0);
  steps_.synchronize(*c.call);

  if (!wants_result(rank)) return;
  for_other_shards([&](const Chunk& chunk) {
    copy_bytes(chunk.leaf->out + chunk.start, slot + chunk.offset, chunk.bytes);
  });
}

// Reduces a batch in one step for each level of a tree. At the start of a level, every rank holds
// the total of its block of consecutive ranks. The rank combines the totals of up to kRadix
// adjacent blocks, reading each total from one member of that block. In a scan, the rank also
// combines the totals of the preceding blocks into its result.
void Collectives::reduce_in_levels(const Collective& c, std::size_t bytes) {
  const int rank = steps_.rank(), size = steps_.size();
  const bool is_scan = c.kind == Kind::kScan;
  total_.resize(std::max(total_.size(), bytes));
  for (const Chunk& chunk : batch_) {
    const std::byte* const own = chunk.leaf->in + chunk.start;
    copy_bytes(total_.data() + chunk.offset, own, chunk.bytes);
    if (own != chunk.leaf->out + chunk.start)
      copy_bytes(chunk.leaf->out + chunk.start, own, chunk.bytes);
  }
  bool has_result = !c.exclusive;
  for (int block = 1; block < size; block *= kRadix) {
    copy_bytes(steps_.begin(bytes), total_.data(), bytes);
    steps_.synchronize(*c.call);
    const int start = rank - rank % (block * kRadix), own = (rank - start) / block;
    const int count = std::min(kRadix, (size - start + block - 1) / block);
    const bool is_last = block * kRadix >= size;
    if (is_last && c.kind == Kind::kReduce && rank != c.root) return;
    const int first = c.reverse ? own + !has_result : 0;
    const int last = c.reverse ? count - 1 : own - !has_result;
    for (const Chunk& chunk : batch_) {
      for (int i = 0; i < count; ++i) {
        const int member = std::min(start + i * block + rank % block, size - 1);
        sources_[i] = steps_.from(member) + chunk.offset;
      }
      const Kernel& kernel = *chunk.leaf->kernel;
      const std::size_t elements = chunk.bytes / kernel.width;
      std::byte* const result = chunk.leaf->out + chunk.start;
      if (!is_last || !is_scan)
        kernel.fold(is_last ? result : total_.data() + chunk.offset, sources_.data(), count,
                    elements);
      sources_[own] = result;
      if (is_scan && first <= last)
        kernel.fold(result, &sources_[first], last - first + 1, elements);
    }
    has_result |= first <= last;
  }
}

// Each rank writes one piece of `bytes` bytes for every other rank, and reduces the pieces that
// were written for it.
void Collectives::reduce_scatter(const Collective& c, std::size_t bytes) {
  const int rank = steps_.rank(), size = steps_.size();
  const auto row = [](const Chunk& chunk, int to) {
    return chunk.leaf->in + to * chunk.leaf->row_bytes + chunk.start;
  };
  std::byte* const slot = steps_.begin(bytes * (size - 1));
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    for (const Chunk& chunk : batch_) {
      copy_bytes(slot + piece(rank, peer) * bytes + chunk.offset, row(chunk, peer), chunk.bytes);
    }
  }
  steps_.synchronize(*c.call);
  for (const Chunk& chunk : batch_) {
    for (int peer = 0; peer < size; ++peer) {
      sources_[peer] = peer == rank ? row(chunk, rank)
                                    : steps_.from(peer) + piece(peer, rank) * bytes + chunk.offset;
    }
    const Kernel& kernel = *chunk.leaf->kernel;
    kernel.fold(chunk.leaf->out + chunk.start, sources_.data(), size, chunk.bytes / kernel.width);
  }
}

// Runs the collectives that only move data, one window of the data in each step. For scatter and
// alltoall, a slot holds a separate piece for each peer. Otherwise a slot holds one block that all
// peers read.
void Collectives::move(const Collective& c) {
  const int rank = steps_.rank(), size = steps_.size();
  const bool bcast = c.kind == Kind::kBcast;
  const bool per_peer = c.kind == Kind::kScatter || c.kind == Kind::kAlltoall;
  const auto sent = [&](int to) { return bcast ? Rows{0, rank == c.root} : c.sent[to]; };
  const auto received = [&](int from) {
    return bcast ? Rows{0, from == c.root} : c.received[from];
  };

  const std::size_t pieces = per_peer ? size - 1 : 1;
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
      std::byte* const to = slot + (per_peer ? piece(rank, peer) * window : 0);
      transfer(rows, [&](const Leaf& leaf, std::size_t at, std::size_t offset, std::size_t bytes) {
        copy_bytes(to + offset, leaf.in + rows.first * leaf.row_bytes + at, bytes);
      });
      if (!per_peer) break;
    }
    steps_.synchronize(*c.call);
    for (int distance = bcast; distance < size; ++distance) {
      const int peer = rank + distance - (rank + distance < size ? 0 : size);
      const Rows rows = received(peer);
      const std::byte* const from = steps_.from(peer) + (per_peer ? piece(peer, rank) * window : 0);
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
