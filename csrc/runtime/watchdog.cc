#include "runtime/watchdog.h"

#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <thread>

#include "base/settings.h"
#include "journal/journal.h"
#include "journal/names.h"
#include "mpi/api.h"
#include "runtime/registry.h"

namespace mpijax::watchdog {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using presence::Fate;

constexpr auto kTick = 50ms;
constexpr auto kStuck = 200ms;     // a shorter wait is not looked into
constexpr auto kGrace = 400ms;     // for a stopped call to return
constexpr auto kLastMessage = 1s;  // for what a rank sent before it left to arrive
constexpr auto kCtrlCLasts = 2s;   // after which Python is taken to have handled it

std::atomic<bool> ctrl_c{false};
struct sigaction python_handler;

// Python's own handler only sets a flag, which nobody reads while the main thread is in a call.
void on_ctrl_c(int signal) {
  ctrl_c = true;
  python_handler.sa_handler(signal);
}

void hook_ctrl_c() {
  sigaction(SIGINT, nullptr, &python_handler);
  if (python_handler.sa_handler == SIG_DFL || python_handler.sa_handler == SIG_IGN) return;
  if (python_handler.sa_flags & SA_SIGINFO) return;
  struct sigaction ours = python_handler;
  ours.sa_handler = on_ctrl_c;
  sigaction(SIGINT, &ours, nullptr);
}

// The call in progress, and the ranks of its communicator that it is known to wait for.
struct Finding {
  Finding();
  std::string description() const;

  journal::Entry entry = journal::current();
  int peer = journal::state.peer;
  std::vector<int> awaited, gone;
  bool died = false;
};

Finding::Finding() {
  const std::shared_ptr<Communicator> comm = registry::try_find(entry.comm_id);
  if (!comm) return;
  for (int rank = 0; rank < comm->group.size; ++rank) {
    const int world_rank = comm->membership.world_ranks[rank];
    if (peer >= 0 ? rank != peer : rank == comm->group.rank) continue;
    const Fate fate = presence::fate_of(world_rank);
    const bool done =
        peer == journal::kAllRanks && !comm->turns.is_behind(world_rank, journal::state.turn);
    if (done && fate != Fate::kDied) continue;
    awaited.push_back(rank);
    if (fate != Fate::kPresent) gone.push_back(rank);
    died |= fate == Fate::kDied;
  }
  if (peer == journal::kAnyRank && gone.size() < awaited.size()) gone.clear();
}

std::string Finding::description() const {
  std::string words = text("in ", entry.call);
  if (entry.comm_id != journal::kNoCommunicator)
    words += text(", on ", name_communicator(entry.comm_id));
  if (peer == journal::kAnyRank) return words + ", for any rank";
  return awaited.empty() ? words : text(words, ", for ", name_ranks(awaited));
}

class Watchdog {
 public:
  explicit Watchdog(int world_rank) : who_(text("rank ", world_rank)) {}

  void tick() {
    const auto now = Clock::now();
    if (ctrl_c.exchange(false)) ctrl_c_at_ = now;
    const std::uint64_t serial = journal::state.serial, waits = journal::state.waits;
    if (!journal::state.busy || serial != wait_.serial || waits != wait_.waits) {
      wait_ = {.serial = serial, .waits = waits, .since = now};
    } else if (wait_.stopped_at) {
      if (now - *wait_.stopped_at > kGrace) end_job();
    } else if (now - wait_.since >= kStuck) {
      examine(now);
    }
  }

 private:
  void examine(Clock::time_point now) {
    const Finding finding;
    const double waited = Seconds(now - wait_.since).count();
    const std::string where = text(std::round(waited * 10) / 10, " s ", finding.description());
    if (finding.gone.empty()) wait_.all_present_at = now;
    const bool may_still_arrive = finding.peer != journal::kAllRanks &&
                                  now - std::max(wait_.since, wait_.all_present_at) < kLastMessage;

    if (ctrl_c_at_ && now - *ctrl_c_at_ < kCtrlCLasts) {
      stop(now, text(who_, " was interrupted after waiting ", where));
    } else if (!finding.gone.empty() && !may_still_arrive) {
      stop(now, text(who_, " waits ", finding.description(), ", but ", name_ranks(finding.gone),
                     finding.died ? " died" : " exited without making the matching call",
                     ". All ranks must make, and differentiate, the same calls."));
    } else if (settings.timeout > 0 && waited >= settings.timeout) {
      stop(now,
           text(who_, " timed out after ", where, ". Its last operations:", journal::recent()));
    } else if (waited >= settings.warn_after && !wait_.reported) {
      wait_.reported = true;
      say(text(who_, " has waited ", where,
               ". It goes on waiting; MPIJAX_TIMEOUT=<seconds> makes this an error."));
    }
  }

  void stop(Clock::time_point now, std::string reason) {
    wait_.stopped_at = now;
    reason_ = reason;
    journal::stop(wait_.serial, std::move(reason));
  }

  [[noreturn]] void end_job() const {
    say(reason_ + "\nThe call is inside MPI and cannot return, so the job ends here.");
    abort_job(1);
  }

  static void say(const std::string& message) {
    std::fputs(text("mpijax: ", message, '\n').c_str(), stderr);
  }

  struct Wait {
    std::uint64_t serial = 0, waits = 0;
    Clock::time_point since = {}, all_present_at = {};
    std::optional<Clock::time_point> stopped_at = {};
    bool reported = false;
  };

  const std::string who_;
  Wait wait_;
  std::string reason_;
  std::optional<Clock::time_point> ctrl_c_at_;
};

}  // namespace

void start(int world_rank, bool watch_ctrl_c) {
  if (watch_ctrl_c) hook_ctrl_c();
  std::thread([watchdog = Watchdog(world_rank)]() mutable {
    for (;; std::this_thread::sleep_for(kTick)) watchdog.tick();
  }).detach();
}

void abort_job(int status) {
  std::this_thread::sleep_for(100ms);  // launchers drop what they have not yet passed on
  signal(SIGALRM, SIG_DFL);
  alarm(3);  // in case another thread holds a lock that MPI_Abort needs
  mpi::Abort.unchecked(mpi::constants.world, status);
  _exit(status);
}

void abort_job_after(double seconds, int status) {
  std::thread([=] {
    std::this_thread::sleep_for(Seconds(seconds));
    abort_job(status);
  }).detach();
}

}  // namespace mpijax::watchdog
