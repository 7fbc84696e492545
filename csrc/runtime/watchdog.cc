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
constexpr auto kStuck = 200ms;     // a shorter wait is not looked into
constexpr auto kPatience = 1s;     // a shorter one survives Ctrl-C, since its peer may only be late
constexpr auto kGrace = 400ms;     // for a stopped call to return
constexpr auto kLastMessage = 1s;  // for what a rank sent before it stopped to arrive
constexpr int kEagerTicks = 40, kTicksPerQuestion = 10;  // in asking ranks of other nodes
constexpr double kSlowestBytesPerSecond = 1e7;
constexpr double kLongJoin = 10;  // seconds

std::atomic<bool> interrupted{false}, joining{false};
struct sigaction python_handler;
std::atomic<std::uint64_t> call_at_ctrl_c{0};
pid_t own_pid;

bool is_interrupted() { return interrupted || call_at_ctrl_c == journal::state.serial; }

void on_ctrl_c(int signal) {
  if (journal::state.busy) call_at_ctrl_c = journal::state.serial.load();
  if (getpid() == own_pid) status_table::advance(Stage::kAlarmed);
  python_handler.sa_handler(signal);
}

// A call that waits, and the ranks of its communicator that it is known to wait for.
struct Finding {
  // The one in progress on the host, unless one on a GPU's stream is given.
  explicit Finding(int tick, const gpu::RunningCall* on_stream = nullptr);
  std::string description() const;
  deadlock::Blockage blockage(double seconds) const;

  journal::Entry entry;
  int peer;
  std::vector<int> others, awaited, gone, ending;
  bool died = false, is_recovering = false;
  std::optional<std::string> excuse;  // of a rank that is out of step
  std::vector<int> world_ranks;
  std::vector<int> to_world(std::vector<int> ranks) const;
  std::string name(const std::vector<int>& ranks) const;
};

Finding::Finding(int tick, const gpu::RunningCall* on_stream)
    : entry(on_stream ? on_stream->entry : journal::current()),
      peer(on_stream ? journal::kAllRanks : journal::state.peer.load()) {
  const std::uint64_t turn = on_stream ? on_stream->turn : journal::state.sequence_number.load();
  const std::shared_ptr<Communicator> comm = registry::try_find(entry.comm_id);
  if (!comm) return;
  const DesyncDetector& desync = comm->desync;
  is_recovering = desync.is_recovering();
  const int size = comm->group.size;
  const bool is_collective = peer == journal::kAllRanks;
  world_ranks = comm->membership.world_ranks;
  // One question at a time, so that a long wait of a large job does not connect all with all.
  if (peer >= 0) {
    desync.ask(peer);
  } else if (size > 1 && (tick < kEagerTicks || tick % kTicksPerQuestion == 0)) {
    const int asked = tick < kEagerTicks ? tick : tick / kTicksPerQuestion;
    desync.ask((comm->group.rank + 1 + asked % (size - 1)) % size);
  }
  std::size_t absent = 0;
  for (int rank = 0; rank < size; ++rank) {
    if (peer >= 0 ? rank != peer : rank == comm->group.rank) continue;
    others.push_back(rank);
    const auto report = desync.report_on(rank);
    const bool has_died = status_table::has_died(world_ranks[rank]);
    const bool is_behind = report && report->turn < turn;
    // A rank that has queued its part will do it, whatever has happened to its later calls.
    const auto own_excuse = report && (is_behind || !on_stream)
                                ? desync.desync_reason(rank, report->comm_state, is_collective)
                                : std::nullopt;
    if (is_collective && !is_behind && !has_died && !own_excuse) continue;
    awaited.push_back(rank);
    const bool is_gone = has_died || (report && report->stage >= Stage::kLeft);
    if (is_gone) gone.push_back(rank);
    if (report && report->stage == Stage::kEnding) ending.push_back(rank);
    if (!excuse) excuse = own_excuse;
    absent += is_gone || own_excuse;
    died |= has_died;
  }
  if (peer == journal::kAnyRank && absent < awaited.size()) {
    gone.clear();
    excuse.reset();
  }
  // The work of a program may go on in its threads or its exit handlers, but then on all ranks.
  if (peer == journal::kAnyRank || status_table::own_stage() >= Stage::kEnding) ending.clear();
}

std::vector<int> Finding::to_world(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = world_ranks[rank];
  return ranks;
}

std::string Finding::name(const std::vector<int>& ranks) const {
  const std::vector<int> in_world = to_world(ranks);
  if (in_world == ranks || std::ranges::min(in_world) < 0) return name_ranks(ranks);
  return text(name_ranks(ranks), " (world ", name_ranks(in_world), ")");
}

std::string Finding::description() const {
  std::string words = text("in ", entry.call);
  if (entry.comm_id != journal::kNoCommunicator)
    words += text(", on ", name_communicator(entry.comm_id));
  if (peer == journal::kAnyRank) return words + ", for any rank";
  return awaited.empty() ? words : text(words, ", for ", name(awaited));
}

deadlock::Blockage Finding::blockage(double seconds) const {
  const bool is_idle = Wait::is_idle || peer != journal::kAllRanks;
  const std::size_t bytes = InFlight::total_bytes() + (is_idle ? 0 : journal::state.bytes.load());
  return {.serial = journal::state.serial,
          .signature = entry.signature,
          .call = description(),
          .seconds = seconds,
          .moving_seconds = static_cast<double>(bytes) / kSlowestBytesPerSecond,
          .is_idle = is_idle,
          .needs_each = peer == journal::kAnyRank ? std::vector<int>() : to_world(awaited),
          .needs_one = to_world(others)};
}

// One wait, from when it was first seen.
struct Watched {
  // Why it is to be given up, if it is. It warns of a long one.
  std::optional<std::string> judge(const Finding& finding, Clock::time_point now, bool is_timed);

  std::uint64_t serial = 0, waits = 0;
  Clock::time_point since = {}, all_present_at = {}, none_ending_at = {};
  int ticks = 0;
  bool reported = false;
};

std::optional<std::string> Watched::judge(const Finding& finding, Clock::time_point now,
                                          bool is_timed) {
  const double waited = Seconds(now - since).count();
  const std::string where = text(std::round(waited * 10) / 10, " s ", finding.description());
  if (finding.gone.empty() && !finding.excuse) all_present_at = now;
  if (finding.ending.empty()) none_ending_at = now;
  const Seconds ending_for = now - std::max(since, none_ending_at);
  const bool may_still_arrive =
      finding.peer != journal::kAllRanks && now - std::max(since, all_present_at) < kLastMessage;

  if (is_interrupted() && now - since >= kPatience)
    return text(name_self(), " was interrupted after waiting ", where);
  if (!finding.gone.empty() && !may_still_arrive) {
    return text(name_self(), " waits ", finding.description(), ", but ", finding.name(finding.gone),
                finding.died ? " died" : " exited without making the matching call",
                ". All ranks must make, and differentiate, the same calls.");
  }
  if (finding.excuse && !may_still_arrive) {
    return text(name_self(), " waits ", finding.description(), ", but the ranks are ",
                *finding.excuse);
  }
  if (!finding.ending.empty() && ending_for.count() > settings.exit_grace) {
    return text(name_self(), " waits ", finding.description(), ", but the program on ",
                finding.name(finding.ending), " ended over ", settings.exit_grace,
                " s ago. If its threads or exit handlers will make the call, raise "
                "MPIJAX_EXIT_GRACE.");
  }
  if (is_timed && settings.timeout > 0 && waited >= settings.timeout) {
    return text(name_self(), " timed out after ", where,
                ". Its last operations:", journal::recent());
  }
  if (joining && waited >= kLongJoin && !std::exchange(reported, true)) {
    say(name_self(), " has waited ", where,
        ", for the other ranks to start mpijax too. If only some ranks use it, set "
        "MPIJAX_AUTO_INIT=0 and call mpijax.init(comm) on those. It goes on waiting.");
  } else if (waited >= settings.warn_after && !std::exchange(reported, true)) {
    say(name_self(), " has waited ", where,
        ". It goes on waiting; MPIJAX_TIMEOUT=<seconds> makes this an error.");
  }
  return {};
}

class Watchdog {
 public:
  void watch_host() {
    const auto now = Clock::now();
    const std::uint64_t serial = journal::state.serial, waits = journal::state.waits;
    if (!journal::state.busy || serial != host_.serial || waits != host_.waits) {
      if (host_.ticks != 0) deadlock::clear();
      host_ = {.serial = serial, .waits = waits, .since = now};
      stopped_at_.reset();
    } else if (stopped_at_) {
      if (now - *stopped_at_ > kGrace) end_job();
    } else if (now - host_.since >= kStuck) {
      examine_host(now);
    }
  }

  // NCCL's calls wait after their handlers have returned.
  void watch_stream() {
    const auto call = gpu::poll_nccl();
    if (!call) return;
    const auto now = Clock::now();
    if (call->serial != stream_.serial) stream_ = {.serial = call->serial, .since = now};
    if (now - stream_.since < kStuck) return;
    if (const auto reason = stream_.judge(Finding(stream_.ticks++, &*call), now, true))
      gpu::abort_nccl(call->serial, *reason);
  }

 private:
  void examine_host(Clock::time_point now) {
    const Finding finding(host_.ticks);
    // Ticks rather than the clock, so that time in which the job was suspended does not count.
    const double watched = Seconds(kStuck + kTick * host_.ticks++).count();
    auto reason = journal::state.on_gpu ? std::nullopt : deadlock::check(finding.blockage(watched));
    // The others in a deadlock raise, and may then come to recover too.
    if (!reason || finding.is_recovering)
      reason = host_.judge(finding, now, !journal::state.awaits_stream);
    if (!reason) return;
    stopped_at_ = now;
    journal::stop(host_.serial, reason_ = *reason);
  }

  [[noreturn]] void end_job() const {
    say(reason_);
    shutdown::give_up(is_interrupted() ? 128 + SIGINT : 1);
  }

  Watched host_, stream_;
  std::optional<Clock::time_point> stopped_at_;  // the host's call, and why
  std::string reason_;
};

}  // namespace

void start() {
  static bool started = false;
  if (std::exchange(started, true)) return;
  std::thread([] {
    for (Watchdog watchdog;; std::this_thread::sleep_for(kTick)) {
      watchdog.watch_host();
      watchdog.watch_stream();
    }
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
