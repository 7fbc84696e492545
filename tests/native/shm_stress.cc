// Runs the shared-memory collectives and mailboxes under ThreadSanitizer, with one thread for each
// rank. The sanitizer checks the protocol against the C++ memory model, so the result also holds
// for processors with weaker memory ordering than the one that runs the test.
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>

#include "base/error.h"
#include "journal/wait.h"
#include "read_counter.h"
#include "reduce/kernel.h"
#include "shm/collectives.h"
#include "shm/mailboxes.h"

using namespace mpijax;

// These definitions replace journal/wait.cc, which would use the process-wide journal.
void Wait::timed_pause() { std::abort(); }
void Wait::back_off() { std::this_thread::yield(); }

namespace {

using Value = std::uint32_t;

// The unit in which the tests allocate the shared memory, so that the memory is aligned.
struct alignas(platform::kLargestCacheLine) Line {
  std::byte bytes[platform::kLargestCacheLine];
};

void expect(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "wrong result: %s\n", what);
  std::abort();
}

Leaf leaf_of(std::vector<Value>& in, std::vector<Value>& out, std::size_t length,
             const Kernel* kernel = find_kernel(Operator::kSum, Element::kUint32)) {
  return {reinterpret_cast<std::byte*>(in.data()), reinterpret_cast<std::byte*>(out.data()),
          length * sizeof(Value), kernel};
}

// Starts one thread for each rank, and calls work(memory, collectives, rank) on each thread.
template <class Work>
void on_ranks(int size, Work work) {
  std::vector<Line> lines(size * shm::Steps::kBytesPerRank / sizeof(Line));
  std::byte* const memory = lines.front().bytes;
  std::vector<int> labels(size);
  std::iota(labels.begin(), labels.end(), 0);
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      shm::Collectives collectives({memory, rank, labels});
      work(memory, collectives, rank);
    });
  }
}

// Runs random collectives of random sizes and checks the results. All ranks use the same seed, so
// they make the same calls.
void check_random_collectives(shm::Collectives& collectives, int rank, int size, int rounds) {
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
    const Leaf leaf = leaf_of(in, result, length);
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
}

// A reduction whose elements are ranges of ranks [first, end). It concatenates the ranges, and
// returns an invalid range unless each range starts where the previous range ends.
void join_ranges(void* out, const void* const* sources, int n, std::size_t count) {
  for (std::size_t i = 0; i < 2 * count; i += 2) {
    const auto at = [&](int source, int end) {
      return static_cast<const Value*>(sources[source])[i + end];
    };
    Value first = at(0, 0);
    for (int source = 1; source < n; ++source) {
      if (at(source, 0) != at(source - 1, 1)) first = ~Value{0};
    }
    const Value last = at(n - 1, 1);
    static_cast<Value*>(out)[i] = first;
    static_cast<Value*>(out)[i + 1] = last;
  }
}

// Checks that an allreduce and all four kinds of scan combine their operands in rank order.
void check_rank_order(shm::Collectives& collectives, Value rank, Value size) {
  const Kernel kernel{.width = 2 * sizeof(Value), .fold = join_ranges};
  const Call call{"order", "here", 0};
  for (int variant = 0; variant < 5; ++variant) {
    const bool is_scan = variant < 4, exclusive = variant & 1, reverse = variant & 2;
    std::vector<Value> range{rank, rank + 1};
    const Leaf leaf = leaf_of(range, range, 2, &kernel);
    collectives.run({.kind = is_scan ? Kind::kScan : Kind::kAllreduce,
                     .call = &call,
                     .leaves = {&leaf, 1},
                     .exclusive = exclusive,
                     .reverse = reverse});
    const std::vector<Value> expected{is_scan && reverse ? rank + exclusive : 0,
                                      is_scan && !reverse ? rank + !exclusive : size};
    expect(expected[0] == expected[1] || range == expected, "rank order");
  }
}

// Checks that all ranks throw when one rank makes a different call.
void check_mismatches_throw(shm::Collectives& collectives, int rank, int size) {
  for (const int differing_rank : {0, size / 2, size - 1}) {
    try {
      const Call call{rank == differing_rank ? "this" : "that", "here",
                      rank == differing_rank ? 1u : 2u};
      collectives.run({.kind = Kind::kBarrier, .call = &call});
      expect(false, "a mismatch went unnoticed");
    } catch (const Error&) {
    }
  }
}

// The reads are counted through the hooks of the sanitizer, which the build for Arm does not have.
#ifdef __SANITIZE_THREAD__

// Returns the largest number of cache lines that any rank reads in one step of a collective.
std::size_t most_lines(int size, Kind kind, std::size_t bytes) {
  std::mutex mutex;
  std::size_t most = 0;
  on_ranks(size, [&](const std::byte* memory, shm::Collectives& collectives, int) {
    std::vector<Value> values(bytes / sizeof(Value));
    const Leaf leaf = leaf_of(values, values, values.size());
    const Call call{"count", "here", 0};
    watch_reads(memory, size * shm::Steps::kBytesPerRank);
    collectives.run({.kind = kind, .call = &call, .leaves = {&leaf, 1}});
    const std::size_t own = take_most_lines();
    const std::lock_guard lock(mutex);
    most = std::max(most, own);
  });
  return most;
}

// Checks that the number of cache lines that a rank reads in a step stays bounded as the node
// grows.
void check_reads_per_step() {
  const struct {
    const char* name;
    Kind kind;
    std::size_t bytes, operands;  // A rank may read `operands` times `bytes` in a step.
  } calls[] = {{"barrier", Kind::kBarrier, 0, 0},
               {"allreduce of 8 B", Kind::kAllreduce, 8, 16},
               {"allreduce of 1 KiB", Kind::kAllreduce, 1 << 10, 16},
               {"allreduce of 64 KiB", Kind::kAllreduce, 64 << 10, 1},
               {"bcast of 1 KiB", Kind::kBcast, 1 << 10, 1},
               {"scan of 8 B", Kind::kScan, 8, 16},
               {"scan of 1 KiB", Kind::kScan, 1 << 10, 16}};
  std::puts("the most cache lines that a rank reads in a step, with 16, 64 and 128 ranks:");
  for (const auto& [name, kind, bytes, operands] : calls) {
    std::printf("  %-20s", name);
    for (const int size : {16, 64, 128}) {
      const std::size_t lines = most_lines(size, kind, bytes);
      std::printf("%6zu", lines);
      expect(lines >= std::max<std::size_t>(8, bytes / 128), "the reads were not counted");
      expect(lines <= 16 + operands * ((bytes + 63) / 64), "a step reads too much");
    }
    std::puts("");
  }
}

#endif

// Sends messages along random ring shifts and checks them. A rank waits only for its peers, so it
// may run several rounds ahead of the other ranks.
void check_mailboxes(std::byte* memory, int rank, int size) {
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
    shm::Message sent{dest, span(in), round}, received{source, span(out), round};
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
  settings.oversubscribed = true;
  for (const int size : {2, 3, 5, 8, 16, 17, 64, 128, 259}) {
    on_ranks(size, [size](const std::byte*, shm::Collectives& collectives, int rank) {
      check_random_collectives(collectives, rank, size,
                               size > 128 ? 0
                               : size > 8 ? 20
                                          : 2000 / size);
      check_rank_order(collectives, rank, size);
      check_mismatches_throw(collectives, rank, size);
    });
  }
#ifdef __SANITIZE_THREAD__
  check_reads_per_step();
#endif
  for (const int size : {2, 5}) {
    std::vector<Line> lines(size * shm::Mailboxes::kBytesPerRank / sizeof(Line));
    std::vector<std::jthread> ranks;
    for (int rank = 0; rank < size; ++rank)
      ranks.emplace_back(check_mailboxes, lines.front().bytes, rank, size);
  }
  std::puts("the shared-memory protocol passed");
}
