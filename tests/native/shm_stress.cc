// The shared-memory collectives with threads for ranks, for ThreadSanitizer. It checks the
// protocol against the C++ memory model, and so against weaker processors than this one.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>

#include "base/error.h"
#include "journal/wait.h"
#include "reduce/kernel.h"
#include "shm/collectives.h"
#include "shm/mailboxes.h"

using namespace mpijax;

void Wait::rest() { std::this_thread::yield(); }

namespace {

using Value = std::uint32_t;

void expect(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "wrong result: %s\n", what);
  std::abort();
}

void run_rank(std::byte* memory, int rank, int size, int rounds) {
  std::vector<int> labels(size);
  std::iota(labels.begin(), labels.end(), 0);
  shm::Collectives collectives({memory, rank, labels});
  std::mt19937 shared(size);
  for (int round = 0; round < rounds; ++round) {
    constexpr std::size_t kLengths[] = {0, 1, 12, 13, 100, 1000, 5000, 40000};
    constexpr Kind kKinds[] = {Kind::kAllreduce,     Kind::kReduce,    Kind::kScan,    Kind::kBcast,
                               Kind::kReduceScatter, Kind::kAllgather, Kind::kAlltoall};
    const std::size_t length = kLengths[shared() % (std::size(kLengths) - 2 * (size > 8))];
    const Kind kind = kKinds[shared() % std::size(kKinds)];
    const int root = static_cast<int>(shared() % size);
    const auto value = [&](int owner, std::size_t i) {
      return static_cast<Value>(round * 7 + owner * 1001 + i);
    };

    std::vector<Value> in(length * size), out(length * size);
    for (std::size_t i = 0; i < in.size(); ++i) in[i] = value(rank, i);
    std::vector<Value>& result = in_place(kind) ? in : out;
    std::vector<Rows> rows(size), first_row(size, {0, 1});
    for (std::size_t peer = 0; peer < rows.size(); ++peer) rows[peer] = {peer, 1};
    const Leaf leaf{reinterpret_cast<std::byte*>(in.data()),
                    reinterpret_cast<std::byte*>(result.data()), length * sizeof(Value),
                    find_kernel(Operator::kSum, Element::kUint32)};
    const Call call{"stress", "here", static_cast<std::uint64_t>(round)};
    collectives.run({.kind = kind,
                     .call = &call,
                     .leaves = {&leaf, 1},
                     .root = root,
                     .sent = kind == Kind::kAllgather ? first_row : rows,
                     .received = rows});

    for (std::size_t i = 0; i < length; ++i) {
      const std::size_t at =
          kind == Kind::kReduceScatter || kind == Kind::kAlltoall ? rank * length + i : i;
      Value sum = 0;
      for (int peer = 0; peer < (kind == Kind::kScan ? rank + 1 : size); ++peer) {
        sum += value(peer, at);
        if (kind >= Kind::kAllgather) expect(out[peer * length + i] == value(peer, at), "movement");
      }
      if (kind == Kind::kBcast) {
        expect(result[i] == value(root, i), "bcast");
      } else if (kind < Kind::kAllgather && (kind != Kind::kReduce || rank == root)) {
        expect(result[i] == sum, "reduction");
      }
    }
  }
  try {
    const Call odd{rank ? "this" : "that", "here", rank ? 1u : 2u};
    collectives.run({.kind = Kind::kBarrier, .call = &odd});
    expect(false, "a mismatch went unnoticed");
  } catch (const Error&) {
  }
}

// Permutations in which a rank may run several rounds ahead of those that it does not meet.
void permute(std::byte* memory, int rank, int size) {
  shm::Mailboxes mailboxes(memory, rank, size);
  std::mt19937 shared(size);
  for (std::uint64_t round = 0; round < 200; ++round) {
    constexpr std::size_t kLengths[] = {0, 10, 11, 16384, 16385, 90000};
    const std::size_t length = kLengths[shared() % std::size(kLengths)];
    const int offset = 1 + static_cast<int>(shared() % (size - 1));
    const int dest = (rank + offset) % size, source = (rank + size - offset) % size;
    std::vector<Value> in(length), out(length), expected(length);
    std::iota(in.begin(), in.end(), round + 1000 * rank);
    std::iota(expected.begin(), expected.end(), round + 1000 * source);
    const auto span = [](std::vector<Value>& values) {
      return Span{reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(Value)};
    };
    shm::Parcel sent{dest, span(in), round}, received{source, span(out), round};
    while (!sent.finished || !received.finished) {
      if (!sent.finished) mailboxes.send(dest, sent);
      if (!received.finished) mailboxes.receive(source, received);
      std::this_thread::yield();
    }
    expect(out == expected, "permutation");
  }
}

}  // namespace

int main() {
  settings.crowded = true;
  for (const int size : {2, 3, 5, 8, 128}) {
    std::vector<std::uint64_t> memory(size * shm::Steps::kBytesPerRank / sizeof(std::uint64_t));
    std::vector<std::jthread> ranks;
    for (int rank = 0; rank < size; ++rank) {
      ranks.emplace_back(run_rank, reinterpret_cast<std::byte*>(memory.data()), rank, size,
                         size > 8 ? 40 : 2000 / size);
    }
  }
  for (const int size : {2, 5}) {
    void* const memory = std::aligned_alloc(4096, size * shm::Mailboxes::kBytesPerRank);
    std::memset(memory, 0, size * shm::Mailboxes::kBytesPerRank);
    std::vector<std::jthread> ranks;
    for (int rank = 0; rank < size; ++rank)
      ranks.emplace_back(permute, static_cast<std::byte*>(memory), rank, size);
  }
  std::puts("the shared-memory protocol passed");
}
