#include "health/shutdown.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <optional>
#include <thread>

#include "base/error.h"
#include "base/settings.h"
#include "health/remote_status.h"
#include "health/status_table.h"
#include "journal/journal.h"
#include "journal/names.h"
#include "mpi/pending.h"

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
  bool sees_everyone = true, may_abort = false, python_has_ended = false;
  std::atomic<int> status{0};
} state;

bool is_forked_child() { return getpid() != state.pid; }

bool mpi_is_running() {
  if (!mpi::Finalized.address) return false;  // it has not started yet
  int finalized = 0;
  mpi::Finalized.unchecked(&finalized);
  return !finalized;
}

[[noreturn]] void abort_job() {
  const int status = std::max<int>(state.status, status_table::worst_status());
  std::this_thread::sleep_for(100ms);  // launchers drop the output that they have not yet passed on
  signal(SIGALRM, SIG_DFL);
  alarm(3);  // in case another thread holds a lock that MPI_Abort needs
  if (mpi_is_running()) mpi::Abort.unchecked(mpi::constants.world, status);
  _exit(status);
}

// Completes when all ranks have started it, and gives the highest of their statuses.
class ExitBarrier {
 public:
  bool test() {
    if (journal::state.busy) return false;  // another thread is inside MPI
    if (!started_) {
      if (!remote_status::stop_asking()) return false;
      worst_ = state.status;
      mpi::Iallreduce(mpi::constants.in_place, &worst_, 1, mpi::constants.int64, mpi::constants.max,
                      *state.comm, pending_.add());
      started_ = true;
    }
    if (!pending_.test()) return false;
    if (state.status != 0) state.status = static_cast<int>(worst_);
    return true;
  }

 private:
  bool started_ = false;
  std::int64_t worst_ = 0;
  mpi::Pending pending_;
};

// Until all ranks have finished, or until those that have not are known to be still at work.
template <class AllHaveFinished>
[[noreturn]] void wait_and_abort(AllHaveFinished all_have_finished) {
  std::fflush(nullptr);
  status_table::advance(Stage::kFinished);
  // A rank that waits for this one needs a moment to notice. Ctrl-C reaches all ranks at once, and
  // so does SIGTERM, but there we cannot see who is still handling it.
  const auto settled = Clock::now() + (state.status == kInterrupted ? 100ms : 1500ms);
  const bool can_tell = state.sees_everyone && state.status != kTerminated;
  try {
    while (!all_have_finished()) {
      if (can_tell && Clock::now() > settled && !status_table::anyone_is_saving()) break;
      std::this_thread::sleep_for(2ms);
    }
  } catch (const Error&) {  // MPI has lost a rank, so there is nobody to wait for
  }
  abort_job();
}

void finish() {
  if (!mpi_is_running()) return;
  if (state.status == 0) return wait_at_exit_barrier();
  ExitBarrier exit_barrier;
  wait_and_abort([&] { return !state.comm || exit_barrier.test(); });
}

// A child shares its parent's connections, so no clean-up of MPI's may run in it.
[[noreturn]] void leave_child(int status) {
  std::fflush(nullptr);
  _exit(status);
}

void at_exit(int status, void*) {
  if (is_forked_child()) leave_child(status);
  if (!state.python_has_ended) return;  // a library has called exit(), and the launcher takes over
  status &= 0xff;
  if (status != 0 && state.may_abort && mpi_is_running())
    fail(status, text("exited with status ", status));
  finish();
  if (state.finalize && mpi_is_running()) mpi::Finalize.unchecked();
}

}  // namespace

void prepare(bool finalize, bool mpi4py_finalizes) {
  state.pid = getpid();
  state.finalize = finalize;
  state.mpi4py_finalizes = mpi4py_finalizes;
  on_exit(at_exit, nullptr);
}

void join(mpi::Handle comm, bool sees_everyone) {
  state.comm = comm;
  state.sees_everyone = sees_everyone;
}

void begin(bool may_abort) {
  state.may_abort = may_abort;
  status_table::advance(Stage::kEnding);
}

void fail(int status, std::string_view how) {
  int none = 0;
  if (!state.status.compare_exchange_strong(none, status) || is_forked_child()) return;
  status_table::post_status(status);
  say(name_self(), ' ', how, "; ending the job");
  std::thread([] {
    std::this_thread::sleep_for(std::chrono::duration<double>(settings.exit_grace));
    if (!mpi_is_running()) return;
    say(name_self(), " failed ", settings.exit_grace,
        " s ago, and not all ranks have shut down. The job ends now; MPIJAX_EXIT_GRACE=<seconds> "
        "sets that limit.");
    abort_job();
  }).detach();
}

void wait_at_exit_barrier() {
  if (!state.comm) return;
  try {
    for (ExitBarrier exit_barrier; !exit_barrier.test();) std::this_thread::sleep_for(200us);
  } catch (const Error&) {  // MPI_Finalize will say what is wrong
  }
  remote_status::close();
  state.comm.reset();
}

void after_python() {
  if (is_forked_child()) {
    if (state.mpi4py_finalizes) leave_child(state.status);
    return;
  }
  state.python_has_ended = true;
  std::fflush(nullptr);
  status_table::advance(Stage::kFinished);
  // After a KeyboardInterrupt Python kills itself with the signal, and at_exit never runs.
  if (state.mpi4py_finalizes || state.status != 0) finish();
}

void give_up(int status) {
  fail(status, "is inside MPI, where a call cannot be stopped");
  wait_and_abort([] { return false; });
}

}  // namespace mpijax::shutdown
