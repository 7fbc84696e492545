// Runs the watchdog, the status thread, the progress thread and the XLA bridge on three real ranks,
// for ThreadSanitizer. Python and XLA are left out, because ThreadSanitizer cannot see how their
// threads synchronise.
//
// Ranks 0 and 1 form one node, and rank 2 another. The sleeps only give the background threads
// something to do, and no check depends on their length.
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <thread>
#include <vector>

#include "health/remote_status.h"
#include "health/shutdown.h"
#include "journal/wait.h"
#include "runtime/registry.h"
#include "runtime/requests.h"
#include "runtime/watchdog.h"
#include "xla_bridge/backend.h"

namespace {

using namespace mpijax;
using namespace std::chrono_literals;
using std::this_thread::sleep_for;

constexpr int kRanks = 3;
const std::vector<int> kWorldRanks{0, 1, 2}, kNodes{0, 0, 2};
// A rank that is this late makes the watchdogs of the other ranks examine their calls.
constexpr auto kLate = 500ms;
const Call kCall{"call()", "threads.cc", 1};
int own_rank;

void check(bool holds, const char* what) {
  if (holds) return;
  say("threads.cc: on rank ", own_rank, ", expected ", what);
  std::_Exit(1);
}

// Returns whether `work` throws an Error.
template <class Work>
bool fails(Work work) {
  try {
    work();
    return false;
  } catch (const Error&) {
    return true;
  }
}

// MPI's handles are integers in MPICH, and pointers in Open MPI.
template <class Native>
std::int64_t bits(Native handle) {
  return (std::intptr_t)handle;
}

Span span_of(std::vector<double>& values) {
  return {reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(double)};
}

mpi::Handle duplicate_world() {
  MPI_Comm comm;
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  return mpi::handle(bits(comm));
}

std::shared_ptr<Communicator> new_communicator() {
  static std::int64_t identity = 1;
  const auto comm = registry::find(
      registry::add(duplicate_world(), {own_rank, kWorldRanks, kNodes, 0, identity += 2}));
  comm->checked_barrier(kCall);
  return comm;
}

// Does what `import mpijax` does.
void start() {
  watchdog::start();
  int level = 0, has_tag_ub = 0, *tag_ub = nullptr;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, &tag_ub, &has_tag_ub);
  check(level == MPI_THREAD_MULTIPLE, "MPI_THREAD_MULTIPLE");
#define CONSTANT(name) {#name, bits(MPI_##name)}
  // clang-format off
  mpi::bind("", {CONSTANT(IN_PLACE), CONSTANT(ANY_SOURCE), CONSTANT(ANY_TAG), CONSTANT(PROC_NULL),
                 CONSTANT(UNDEFINED), CONSTANT(ERR_TRUNCATE), CONSTANT(COMM_WORLD), CONSTANT(BYTE),
                 CONSTANT(INT64_T), CONSTANT(FLOAT), CONSTANT(DOUBLE), CONSTANT(SUM),
                 CONSTANT(PROD), CONSTANT(MAX),
                 {"status_source", offsetof(MPI_Status, MPI_SOURCE) / 4},
                 {"status_tag", offsetof(MPI_Status, MPI_TAG) / 4},
                 {"handle_bytes", sizeof(MPI_Comm)}, {"is_open_mpi", sizeof(MPI_Comm) == 8},
                 {"thread_multiple", true}, {"tag_ub", *tag_ub}});
  // clang-format on
  settings.world_rank = own_rank;
  settings.oversubscribed = true;
  shutdown::prepare(false, false);

  if (own_rank == 1) sleep_for(kLate);
  const journal::Activity activity(journal::kNoCommunicator, kCall);
  mpi::Handle node;
  mpi::Comm_split(mpi::constants.world, kNodes[own_rank], own_rank, &node);
  const std::vector<int> local_ranks = own_rank == 2 ? std::vector{2} : std::vector{0, 1};
  const Group group{node, own_rank - kNodes[own_rank], static_cast<int>(local_ranks.size())};
  check(status_table::open(group, local_ranks), "a status table");
  const mpi::Handle side_channel = duplicate_world();
  shutdown::join(side_channel, false);
  remote_status::open(side_channel);
}

// Each rank is late once. Straight after the wait, the ranks change what their watchdogs have read.
void wait_for_late_ranks() {
  for (int late = 0; late < kRanks; ++late) {
    const auto comm = new_communicator();
    if (own_rank == late) sleep_for(kLate);
    comm->checked_barrier(kCall);
    set_communicator_name(comm->id, "a renamed communicator");
    settings.warn_after = 300 + late;
    registry::remove(comm->id);
  }
}

// A message around the ring of ranks and an allreduce, which are in flight together.
class Requests {
 public:
  Requests(Communicator& comm, std::size_t count) : comm_(comm), values_(count, own_rank + 1) {
    const Span span = span_of(values_);
    const Leaf leaf{span.data, nullptr, span.bytes, find_kernel(Operator::kSum, Element::kFloat64)};
    comm.guard(kCall, [&] {
      received_ = requests::add(requests::receive(comm, kCall, {span.bytes}, {source_, 0, 0}));
      sent_ = requests::add(requests::send(comm, kCall, {&span, 1}, {dest_, 0, 0}, copy_bytes));
      sum_ = requests::add(requests::allreduce(comm, kCall, {&leaf, 1}, copy_bytes));
    });
  }

  void wait_and_check() {
    check(wait(received_) == source_ + 1, "the message of the previous rank");
    check(wait(sum_) == 6, "the sum over the ranks");
    wait(sent_);
  }

 private:
  // Waits for a request as its handler does, and returns the last number of its result.
  double wait(std::int64_t id) {
    comm_.guard(kCall, [&] {
      Request& request = requests::find(id);
      request.announce();
      for (Wait wait(Wait::kForMessage); !request.test();) wait.pause();
      requests::take(id)->deliver({{span_of(values_)}}, copy_bytes);
    });
    return values_.back();
  }

  Communicator& comm_;
  std::vector<double> values_;
  const int source_ = (own_rank + kRanks - 1) % kRanks, dest_ = (own_rank + 1) % kRanks;
  std::int64_t received_, sent_, sum_;
};

// The pause before the wait varies, so that either the caller or the progress thread finishes the
// requests.
void overlap_requests() {
  const auto comm = new_communicator();
  for (int round = 0; round < 24; ++round) {
    Requests small(*comm, 1), large(*comm, 1 << 15);
    sleep_for(round == own_rank ? kLate : round % 4 * 2ms);
    large.wait_and_check();
    small.wait_and_check();
  }
}

// The watchdog stops a wait on rank 0, and the ranks drop requests that the progress thread polls.
void stop_a_call() {
  const auto comm = new_communicator();
  if (own_rank == 0) {
    Requests unmatched(*comm, 1);
    settings.timeout = 0.5;
    check(fails([&] { unmatched.wait_and_check(); }), "a timeout");
    settings.timeout = 0;
  }
  requests::drop(*comm);
  registry::remove(comm->id);
}

// Does what XLA and Python do to create a clique, including the warm-up program.
xla_bridge::Clique* new_clique(xla_bridge::Backend& backend, const std::vector<int>& members) {
  xla_bridge::announce(members);
  const auto place = std::ranges::find(members, own_rank) - members.begin();
  xla_bridge::Clique* const clique = backend.split(static_cast<int>(place));
  backend.collect(clique, Kind::kAllgather, nullptr, nullptr, 0, Element::kUint8, Operator::kSum);
  return clique;
}

// Runs an allgather, an allreduce and a permutation of `count` numbers, and checks the results.
void run_sharded_program(xla_bridge::Backend& backend, xla_bridge::Clique* clique, int count) {
  const int rank = backend.rank(clique), size = backend.size(clique);
  std::vector<double> own(count, rank), all(count * size);
  const auto collect = [&](Kind kind) {
    backend.collect(clique, kind, own.data(), all.data(), count, Element::kFloat64, Operator::kSum);
  };
  collect(Kind::kAllgather);
  check(all.back() == size - 1, "the last rank's block");
  collect(Kind::kAllreduce);
  check(all[0] == size * (size - 1) / 2, "the sum over the clique");
  backend.post(clique, false, all.data(), 8 * count, (rank + 1) % size);
  backend.post(clique, true, own.data(), 8 * count, (rank + size - 1) % size);
  backend.wait();
  check(all[0] == (rank + 1) % size, "the next rank's block");
}

void drive_the_bridge_from_two_threads() {
  xla_bridge::Backend& backend = *xla_bridge::open(new_communicator()->id);
  xla_bridge::Clique* const world = new_clique(backend, kWorldRanks);

  // The threads take turns. The counter is relaxed, so that only the bridge orders their accesses.
  std::atomic<int> turn{0};
  const auto take_turns = [&](int first) {
    for (int own_turn = first; own_turn < 8; own_turn += 2) {
      while (turn.load(std::memory_order_relaxed) != own_turn) sleep_for(1ms);
      run_sharded_program(backend, world, 1 + own_turn);
      turn.store(own_turn + 1, std::memory_order_relaxed);
    }
  };
  {
    const std::jthread even(take_turns, 0), odd(take_turns, 1);
  }

  // Rank 0 enters the bridge on two threads at once, while a third thread compiles a program. The
  // bridge may reject the calls, which must not take a data race.
  if (own_rank == 2) return;
  xla_bridge::Clique* const pair = new_clique(backend, {0, 1});
  run_sharded_program(backend, pair, 1);
  if (own_rank == 1) sleep_for(kLate);
  const auto reduce = [&] {
    double own = 1, sum = 0;
    const bool was_rejected = fails([&] {
      backend.collect(pair, Kind::kAllreduce, &own, &sum, 1, Element::kFloat64, Operator::kSum);
    });
    check(was_rejected || sum == 2, "an error or the sum over the pair");
  };
  const std::jthread first(reduce), second(reduce);
  new_clique(backend, {1, 0});
}

// Ends with requests in flight, and with a late rank, so that all threads are still at work.
void finish() {
  const Requests forgotten(*new_communicator(), 1);
  check(requests::abandon().size() == 1, "one report for the one source line");
  if (own_rank == 2) sleep_for(kLate);
  check(shutdown::all_ranks_exit_cleanly(), "no failure");
  shutdown::wait_at_exit_barrier();
  MPI_Finalize();
}

}  // namespace

int main() {
  start();
  new_communicator();  // The first communicator is the world.
  wait_for_late_ranks();
  overlap_requests();
  stop_a_call();
  drive_the_bridge_from_two_threads();
  finish();
}
