// Implements the watchdog. On each tick it finds which ranks the current call waits for
// (WaitStatus), and decides whether to warn or to stop the call (WaitTimer).
#include "runtime/watchdog.h"

#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>
#include <utility>

#include "base/settings.h"
#include "health/deadlock.h"
#include "health/shutdown.h"
#include "journal/journal.h"
#include "journal/names.h"
#include "journal/wait.h"
#include "runtime/registry.h"

namespace mpijax::watchdog {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using status_table::Stage;

constexpr auto kTick = 50ms;
// A longer time between two ticks means that the process was suspended.
constexpr auto kLongestTick = 250ms;
constexpr auto kExamineAfter = 200ms;  // Shorter waits are not examined.
// Ctrl-C does not stop a shorter wait, because the peer may only be late.
constexpr auto kInterruptAfter = 1s;
constexpr auto kStopGrace = 400ms;  // A stopped call must return within this time.
// A message that a rank sent before it exited or failed gets this long to arrive.
constexpr auto kMessageGrace = 1s;
// During a wait, one rank's status is requested on each of the first kFastQueryTicks ticks, and
// then once every kTicksPerQuery ticks. Only ranks on other nodes need to be asked.
constexpr int kFastQueryTicks = 40, kTicksPerQuery = 10;
// Deadlock detection assumes that data moves at least this fast.
constexpr double kSlowestBytesPerSecond = 1e7;
constexpr double kJoinWarnSeconds = 10;

std::atomic<bool> interrupted{false}, joining{false};
struct sigaction python_handler;
std::atomic<std::uint64_t> call_at_ctrl_c{0};
pid_t own_pid;

bool is_interrupted() { return interrupted || call_at_ctrl_c == journal::state.serial; }

// Records which call was interrupted, tells the local ranks, and runs Python's handler.
void on_ctrl_c(int signal) {
  if (journal::state.busy) call_at_ctrl_c = journal::state.serial.load();
  if (getpid() == own_pid) status_table::advance(Stage::kHandlingError);
  python_handler.sa_handler(signal);
}

// A clock that stands still while the process is suspended. All timers of the watchdog use this
// clock, so that a job that is stopped and continued does not time out.
class RunningClock {
 public:
  // Advances the clock, and returns whether the process was suspended since the previous tick.
  bool tick() {
    const auto previous = std::exchange(steady_, Clock::now());
    const bool was_suspended = steady_ - previous > kLongestTick;
    running_ += was_suspended ? Clock::duration(kTick) : steady_ - previous;
    return was_suspended;
  }
  Clock::time_point now() const { return running_; }
  // Returns the steady clock's time at the latest tick.
  Clock::time_point steady() const { return steady_; }

 private:
  Clock::time_point steady_ = Clock::now(), running_ = steady_;
};

// The period, on the steady clock, in which the call in progress has run without any progress.
class Standstill {
 public:
  Standstill() = default;
  explicit Standstill(Clock::time_point start) : since(start), until(start), counted_at_(start) {}

  // Extends the period if the call is still blocked, or restarts the period if MPI has moved data.
  void update(Clock::time_point now) {
    if (InFlight::finished() != finished_) *this = Standstill(now);
    // A wait for shared memory counts only as far as its thread has polled. The first poll that is
    // counted may have begun earlier, so two polls are needed.
    if (Wait::is_idle && Wait::polls - polls_ < 2) return;
    until = std::exchange(counted_at_, now);
    polls_ = Wait::polls;
  }

  Clock::time_point since, until;

 private:
  Clock::time_point counted_at_;  // When `polls_` was read.
  std::uint64_t polls_ = Wait::polls, finished_ = InFlight::finished();
};

// A snapshot of a waiting call, and of the ranks that it is known to wait for.
struct WaitStatus {
  // Examines the call `on_stream` if given, and otherwise the call in progress on the host. `tick`
  // counts the earlier examinations of the same wait.
  explicit WaitStatus(int tick, const gpu::RunningCall* on_stream = nullptr);
  std::string description() const;
  // Describes the wait for the deadlock detector.
  deadlock::BlockedCall blockage(const Standstill& standstill) const;

  journal::Entry entry;
  int peer;  // A rank, journal::kAllRanks or journal::kAnyRank.
  std::uint64_t sequence_number;
  // Ranks of the communicator. `others` are all that the call involves, and `awaited` are those
  // that it is known to wait for. Of the awaited ranks, `gone` have exited or died, and `ending`
  // have reached the end of their program.
  std::vector<int> others, awaited, gone, ending;
  bool died = false, is_recovering = false;
  std::optional<std::string> desync_reason;  // Set if an awaited rank is out of step.
  std::vector<int> world_ranks;
  std::vector<int> to_world(std::vector<int> ranks) const;
  // Formats ranks for a message, and adds their world ranks if those differ.
  std::string name(const std::vector<int>& ranks) const;
};

WaitStatus::WaitStatus(int tick, const gpu::RunningCall* on_stream)
    : entry(on_stream ? on_stream->entry : journal::current()),
      peer(on_stream ? journal::kAllRanks : journal::state.peer.load()),
      sequence_number(on_stream ? on_stream->sequence_number
                                : journal::state.sequence_number.load()) {
  const std::shared_ptr<Communicator> comm = registry::try_find(entry.comm_id);
  if (!comm) return;
  const DesyncDetector& desync = comm->desync;
  is_recovering = desync.is_recovering();
  const int size = comm->group.size;
  const bool is_collective = peer == journal::kAllRanks;
  world_ranks = comm->membership.world_ranks;
  // Ask one rank at a time, so that a long wait in a large job does not open connections between
  // all pairs of ranks.
  if (peer >= 0) {
    desync.ask(peer);
  } else if (size > 1 && (tick < kFastQueryTicks || tick % kTicksPerQuery == 0)) {
    const int asked = tick < kFastQueryTicks ? tick : tick / kTicksPerQuery;
    desync.ask((comm->group.rank + 1 + asked % (size - 1)) % size);
  }
  std::size_t absent = 0;
  for (int rank = 0; rank < size; ++rank) {
    if (peer >= 0 ? rank != peer : rank == comm->group.rank) continue;
    others.push_back(rank);
    const auto report = desync.report_on(rank);
    const bool has_died = status_table::has_died(world_ranks[rank]);
    const bool is_behind = report && report->sequence_number < sequence_number;
    // A rank that has queued its part on its GPU stream will run that part, even if its later calls
    // have failed.
    const auto rank_desync_reason =
        report && (is_behind || !on_stream)
            ? desync.desync_reason(rank, report->comm_state, is_collective)
            : std::nullopt;
    if (is_collective && !is_behind && !has_died && !rank_desync_reason) continue;
    awaited.push_back(rank);
    const bool is_gone = has_died || (report && report->stage >= Stage::kNoMoreCalls);
    if (is_gone) gone.push_back(rank);
    if (report && report->stage == Stage::kShuttingDown) ending.push_back(rank);
    if (!desync_reason) desync_reason = rank_desync_reason;
    absent += is_gone || rank_desync_reason;
    died |= has_died;
  }
  // A receive from any source can still succeed while one possible sender remains.
  if (peer == journal::kAnyRank && absent < awaited.size()) {
    gone.clear();
    desync_reason.reset();
  }
  // A program may continue its work in threads or exit handlers, but then does so on all ranks.
  // Ranks that are ending are therefore not an error if this rank is ending too.
  if (peer == journal::kAnyRank || status_table::own_stage() >= Stage::kShuttingDown)
    ending.clear();
}

std::vector<int> WaitStatus::to_world(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = world_ranks[rank];
  return ranks;
}

std::string WaitStatus::name(const std::vector<int>& ranks) const {
  const std::vector<int> in_world = to_world(ranks);
  if (in_world == ranks || std::ranges::min(in_world) < 0) return name_ranks(ranks);
  return text(name_ranks(ranks), " (world ", name_ranks(in_world), ")");
}

std::string WaitStatus::description() const {
  std::string words = text("in ", entry.call);
  if (entry.comm_id != journal::kNoCommunicator)
    words += text(", on ", name_communicator(entry.comm_id));
  if (peer == journal::kAnyRank) return words + ", for any rank";
  return awaited.empty() ? words : text(words, ", for ", name(awaited));
}

deadlock::BlockedCall WaitStatus::blockage(const Standstill& standstill) const {
  using enum deadlock::Awaited;
  const auto kind = Wait::is_idle                ? kSharedMemory
                    : peer == journal::kAllRanks ? kCollective
                                                 : kMessage;
  const std::size_t bytes =
      InFlight::total_bytes() + (kind == kCollective ? journal::state.bytes.load() : 0);
  return {.state = {.serial = journal::state.serial,
                    .signature = entry.signature,
                    .sequence_number = sequence_number,
                    .awaited = kind,
                    .has_requests = InFlight::any(),
                    .since = standstill.since,
                    .until = standstill.until,
                    .moving_seconds = static_cast<double>(bytes) / kSlowestBytesPerSecond},
          .call = description(),
          .needs_all_of = peer == journal::kAnyRank ? std::vector<int>() : to_world(awaited),
          .needs_any_of = to_world(others)};
}

// Times one wait from when the watchdog first saw it.
struct WaitTimer {
  // Returns the error message if the call should be stopped, and otherwise warns once about a long
  // wait. MPIJAX_TIMEOUT applies only if `is_timed`.
  std::optional<std::string> reason_to_stop(const WaitStatus& status, Clock::time_point now,
                                            bool is_timed);

  std::uint64_t serial = 0, waits = 0;
  Clock::time_point since = {}, all_present_at = {}, none_ending_at = {};
  int ticks = 0;
  bool reported = false;
};

std::optional<std::string> WaitTimer::reason_to_stop(const WaitStatus& status,
                                                     Clock::time_point now, bool is_timed) {
  const double waited = Seconds(now - since).count();
  const std::string where = text(std::round(waited * 10) / 10, " s ", status.description());
  if (status.gone.empty() && !status.desync_reason) all_present_at = now;
  if (status.ending.empty()) none_ending_at = now;
  const Seconds ending_for = now - std::max(since, none_ending_at);
  const bool may_still_arrive =
      status.peer != journal::kAllRanks && now - std::max(since, all_present_at) < kMessageGrace;

  if (is_interrupted() && now - since >= kInterruptAfter)
    return text(name_self(), " was interrupted after waiting ", where);
  if (!status.gone.empty() && !may_still_arrive) {
    return text(name_self(), " waits ", status.description(), ", but ", status.name(status.gone),
                status.died ? " died" : " exited without making the matching call",
                ". All ranks must make, and differentiate, the same calls.");
  }
  if (status.desync_reason && !may_still_arrive) {
    return text(name_self(), " waits ", status.description(), ", but the ranks are ",
                *status.desync_reason);
  }
  if (!status.ending.empty() && ending_for.count() > settings.exit_grace) {
    return text(name_self(), " waits ", status.description(), ", but the program on ",
                status.name(status.ending), " ended over ", settings.exit_grace.load(),
                " s ago. If its threads or exit handlers will make the call, raise "
                "MPIJAX_EXIT_GRACE.");
  }
  if (is_timed && settings.timeout > 0 && waited >= settings.timeout) {
    return text(name_self(), " timed out after ", where,
                ". Its last operations:", journal::recent());
  }
  if (joining && waited >= kJoinWarnSeconds && !std::exchange(reported, true)) {
    say(name_self(), " has waited ", where,
        ", for the other ranks to start mpijax too. If only some ranks use it, set "
        "MPIJAX_AUTO_INIT=0 and call mpijax.init(comm) on those ranks. This rank is still "
        "waiting.");
  } else if (waited >= settings.warn_after && !std::exchange(reported, true)) {
    say(name_self(), " has waited ", where,
        ". This rank is still waiting; set MPIJAX_TIMEOUT=<seconds> to make a long wait an error.");
  }
  return {};
}

class Watchdog {
 public:
  void tick() {
    // The other ranks may have moved on while this process was suspended.
    if (clock_.tick()) standstill_ = Standstill(clock_.steady());
    watch_host(clock_.now());
    watch_stream(clock_.now());
  }

 private:
  bool is_in_same_wait() const {
    return journal::state.busy && journal::state.serial == host_.serial &&
           journal::state.waits == host_.waits;
  }

  // Monitors the call in progress on the host. A new call, or a new wait within the call, restarts
  // the timer.
  void watch_host(Clock::time_point now) {
    if (!is_in_same_wait()) {
      if (host_.ticks != 0) deadlock::clear();
      host_ = {.serial = journal::state.serial, .waits = journal::state.waits, .since = now};
      standstill_ = Standstill(Clock::now());
      stopped_at_.reset();
    } else if (stopped_at_) {
      if (now - *stopped_at_ > kStopGrace) end_job();
    } else if (now - host_.since >= kExamineAfter) {
      examine_host(now);
    }
  }

  // Monitors the oldest running NCCL call, which waits on the stream after its handler has
  // returned.
  void watch_stream(Clock::time_point now) {
    const auto call = gpu::poll_nccl();
    if (!call) return;
    if (call->serial != stream_.serial) stream_ = {.serial = call->serial, .since = now};
    if (now - stream_.since < kExamineAfter) return;
    if (const auto reason = stream_.reason_to_stop(WaitStatus(stream_.ticks++, &*call), now, true))
      gpu::abort_nccl(call->serial, *reason);
  }

  void examine_host(Clock::time_point now) {
    standstill_.update(clock_.steady());
    const WaitStatus status(host_.ticks++);
    const deadlock::BlockedCall blockage = status.blockage(standstill_);
    if (!is_in_same_wait()) return;  // The snapshot may mix two calls.
    auto reason = journal::state.on_gpu ? std::nullopt : deadlock::check(blockage);
    // Do not stop recover() for a deadlock: the other ranks in the deadlock raise, and may then
    // call recover() too.
    if (!reason || status.is_recovering)
      reason = host_.reason_to_stop(status, now, !journal::state.awaits_stream);
    if (!reason) return;
    stopped_at_ = now;
    journal::stop(host_.serial, reason_ = *reason);
  }

  [[noreturn]] void end_job() const {
    say(reason_);
    shutdown::abort_stuck_rank(is_interrupted() ? 128 + SIGINT : 1);
  }

  RunningClock clock_;
  WaitTimer host_, stream_;
  Standstill standstill_;
  // When the host's call was stopped; `reason_` says why.
  std::optional<Clock::time_point> stopped_at_;
  std::string reason_;
};

}  // namespace

void start() {
  static bool started = false;
  if (std::exchange(started, true)) return;
  std::thread([] {
    for (Watchdog watchdog;; std::this_thread::sleep_for(kTick)) watchdog.tick();
  }).detach();
}

void set_joining(bool value) { joining = value; }
void set_interrupted(bool value) { interrupted = value; }

void hook_ctrl_c() {
  own_pid = getpid();
  sigaction(SIGINT, nullptr, &python_handler);
  if (python_handler.sa_handler == SIG_DFL || python_handler.sa_handler == SIG_IGN) return;
  if (python_handler.sa_flags & SA_SIGINFO) return;
  struct sigaction ours = python_handler;
  ours.sa_handler = on_ctrl_c;
  sigaction(SIGINT, &ours, nullptr);
}

}  // namespace mpijax::watchdog
