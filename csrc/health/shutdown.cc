// Implements the exit barrier, the exit handler, and the abort of a job in which a rank has failed.
#include "health/shutdown.h"

#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <mutex>
#include <optional>
#include <thread>

#include "base/error.h"
#include "base/settings.h"
#include "health/remote_status.h"
#include "health/status_table.h"
#include "journal/journal.h"
#include "journal/names.h"
#include "mpi/background.h"
#include "mpi/pending.h"
#include "platform/system.h"

namespace mpijax::shutdown {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using status_table::Stage;

constexpr int kInterrupted = 128 + SIGINT, kTerminated = 128 + SIGTERM;

struct {
  pid_t pid;
  bool finalize, mpi4py_finalizes;
  std::optional<mpi::Handle> comm;
  bool may_abort = false, python_has_ended = false;
  // Other threads use the remaining fields too.
  std::atomic<bool> all_ranks_are_local{true}, has_passed_barrier{false};
  std::atomic<int> status{0};  // The exit status of this rank's failure, or 0.
  // Guards `is_finalizing`. The mutex is held during MPI_Abort, so that MPI_Finalize cannot begin.
  std::mutex abort_mutex;
  bool is_finalizing = false;
} state;

bool is_forked_child() { return getpid() != state.pid; }

bool mpi_is_running() {
  if (!mpi::Finalized.address) return false;  // MPI has not been bound yet.
  int finalized = 0;
  mpi::Finalized.unchecked(&finalized);
  return !finalized;
}

// Ends all ranks with the highest exit status that is known on this node.
[[noreturn]] void abort_job() {
  const int status = std::max<int>(state.status, status_table::worst_status());
  // Pause first, because launchers drop the output that they have not yet forwarded.
  std::this_thread::sleep_for(100ms);
  // Let SIGALRM kill the process if MPI_Abort blocks on a lock that another thread holds.
  signal(SIGALRM, SIG_DFL);
  alarm(3);
  const std::lock_guard lock(state.abort_mutex);
  // Without MPI_Abort, the launcher ends the job when it sees the exit status.
  if (!state.is_finalizing && mpi_is_running()) mpi::Abort.unchecked(mpi::constants.world, status);
  _exit(status);
}

// A non-blocking barrier that also computes the highest exit status of all ranks. MPI writes to the
// object until the barrier completes, which it may never do, so objects are never destroyed.
class ExitBarrier {
 public:
  static ExitBarrier& enter() { return *new ExitBarrier; }

  // Returns the highest status once all ranks have entered.
  std::optional<int> test() {
    return pending_.test() ? std::optional(static_cast<int>(worst_)) : std::nullopt;
  }

 private:
  ExitBarrier() {
    mpi::Iallreduce(mpi::constants.in_place, &worst_, 1, mpi::constants.int64, mpi::constants.max,
                    *state.comm, pending_.add());
  }

  std::int64_t worst_ = state.status;
  mpi::Pending pending_;
};

// Enters the last barrier before MPI_Finalize as soon as that is possible, and returns whether all
// ranks have entered it. A failed rank then adopts the highest exit status.
bool all_ranks_have_finished() {
  static ExitBarrier* barrier = nullptr;
  if (!state.comm) return true;
  remote_status::poll();
  if (journal::state.busy) return false;  // Another thread is in a call, and so may be using MPI.
  if (!barrier && !remote_status::stop_asking()) return false;
  if (!barrier) barrier = &ExitBarrier::enter();
  const std::optional<int> worst = barrier->test();
  if (worst && state.status != 0) state.status = *worst;
  return worst.has_value();
}

// Gives ranks that are shutting down time to finish, and then calls MPI_Abort. Does not wait for
// ranks that are known to be still running normally.
template <class AllHaveFinished>
[[noreturn]] void wait_and_abort(AllHaveFinished all_have_finished) {
  std::fflush(nullptr);
  status_table::advance(Stage::kFinished);
  // A rank that waits for this rank needs a moment to notice the failure and begin its own
  // shutdown. Ctrl-C needs less time, because it reaches all ranks at once.
  const auto earliest_abort = Clock::now() + (state.status == kInterrupted ? 100ms : 1500ms);
  // SIGTERM also reaches all ranks at once, but the status table does not show which ranks are
  // still handling it.
  const bool trusts_status_table = state.all_ranks_are_local && state.status != kTerminated;
  try {
    while (!all_have_finished()) {
      if (trusts_status_table && Clock::now() > earliest_abort &&
          !status_table::any_local_rank_is_exiting())
        break;
      std::this_thread::sleep_for(2ms);
    }
  } catch (const Error&) {
    // MPI has lost a rank, so the barrier cannot finish.
  }
  abort_job();
}

// Waits at the exit barrier. If this rank has failed, aborts the job instead of returning.
void finish() {
  if (!mpi_is_running()) return;
  if (state.status == 0) return wait_at_exit_barrier();
  wait_and_abort(all_ranks_have_finished);
}

// Exits without running the remaining exit handlers. A forked child shares its parent's
// connections, so MPI's clean-up must not run in the child.
[[noreturn]] void exit_forked_child(int status) {
  std::fflush(nullptr);
  _exit(status);
}

// Where the system does not reveal the exit status, only the failures that Python has reported are
// known.
void at_exit(std::optional<int> status) {
  if (is_forked_child()) {
    // If the status is not known, let exit() continue, because ending here would lose the status.
    if (status || state.status != 0) exit_forked_child(status.value_or(state.status));
    return;
  }
  // If Python is still running, a library has called exit(). The launcher then ends the job.
  if (!state.python_has_ended) return;
  if (status.value_or(0) != 0 && state.may_abort && mpi_is_running())
    fail(*status, text("exited with status ", *status));
  finish();
  if (state.finalize && mpi_is_running()) mpi::Finalize.unchecked();
}

}  // namespace

void prepare(bool finalize, bool mpi4py_finalizes) {
  state.pid = getpid();
  state.finalize = finalize;
  state.mpi4py_finalizes = mpi4py_finalizes;
  platform::call_at_exit(at_exit);
}

void join(mpi::Handle comm, bool all_ranks_are_local) {
  state.comm = comm;
  state.all_ranks_are_local = all_ranks_are_local;
}

void begin(bool may_abort) {
  state.may_abort = may_abort;
  status_table::advance(Stage::kShuttingDown);
}

void fail(int status, std::string_view how) {
  int none = 0;
  if (!state.status.compare_exchange_strong(none, status) || is_forked_child()) return;
  status_table::publish_exit_status(status);
  say(name_self(), ' ', how, "; ending the job");
  std::thread([grace = settings.exit_grace.load()] {
    std::this_thread::sleep_for(std::chrono::duration<double>(grace));
    if (state.has_passed_barrier) return;
    say(name_self(), " failed ", grace,
        " s ago, and not all ranks have shut down. The job ends now; MPIJAX_EXIT_GRACE=<seconds> "
        "sets that limit.");
    abort_job();
  }).detach();
}

bool all_ranks_exit_cleanly() {
  for (ExitBarrier& barrier = ExitBarrier::enter();; std::this_thread::sleep_for(2ms)) {
    remote_status::poll();
    if (const std::optional<int> worst = barrier.test()) return *worst == 0;
    if (state.status != 0 || status_table::worst_status() != 0) return false;
  }
}

void keep_threads_out_of_mpi() {
  mpi::BackgroundAccess::revoke();
  const std::lock_guard lock(state.abort_mutex);
  state.is_finalizing = true;
}

void wait_at_exit_barrier() {
  try {
    while (!all_ranks_have_finished()) std::this_thread::sleep_for(200us);
  } catch (const Error&) {
    // MPI_Finalize will report the problem.
  }
  state.has_passed_barrier = true;
  keep_threads_out_of_mpi();
  remote_status::close();
  state.comm.reset();
}

void after_python() {
  if (is_forked_child()) {
    if (state.mpi4py_finalizes) exit_forked_child(state.status);
    return;
  }
  state.python_has_ended = true;
  std::fflush(nullptr);
  status_table::advance(Stage::kFinished);
  // From here on, other code could finalize MPI unnoticed: a program that embeds Python, or the
  // exit handler of a library. The callback that reports MPI_Finalize needs Python.
  mpi::BackgroundAccess::revoke();
  // Finish now if at_exit would be too late or would not run. mpi4py finalizes MPI before at_exit,
  // and after a KeyboardInterrupt Python kills itself with SIGINT, which skips the exit handlers.
  if (state.mpi4py_finalizes || state.status != 0) finish();
}

void abort_stuck_rank(int status) {
  fail(status, "is inside MPI, where a call cannot be stopped");
  wait_and_abort([] { return false; });
}

}  // namespace mpijax::shutdown
