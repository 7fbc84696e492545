// Keeps the profiler's counters, and splits the time of each call into moving and waiting.
#include "journal/profile.h"

#include <algorithm>
#include <deque>

#include "journal/journal.h"
#include "journal/wait.h"

namespace mpijax::profile {
namespace {

// A source line and a function name. The views point into the strings of a Counters in `all`.
using Key = std::pair<std::string_view, std::string_view>;

// These containers are never destroyed, because exit handlers may still make calls.
auto& scopes = *new std::vector<std::vector<int>>;
auto& all = *new std::deque<Counters>;
auto& by_key = *new std::map<Key, Counters*>;
std::uint64_t epoch = 0;
Clock::time_point epoch_began;

// Returns the counters for the call's source line and function, and creates them on first use.
Counters& counters_for(const Call& call) {
  const std::string_view function =
      call.function.empty() ? call.what.substr(0, call.what.find('(')) : call.function;
  static Counters* latest = nullptr;
  if (latest && latest->site == call.site && latest->function == function) return *latest;
  if (const auto found = by_key.find({call.site, function}); found != by_key.end())
    return *(latest = found->second);
  Counters& totals = all.emplace_back();
  totals.site = call.site;
  totals.function = function;
  return *(by_key[{totals.site, totals.function}] = &totals);
}

}  // namespace

void set_scopes(std::vector<std::vector<int>> now) {
  scopes = std::move(now);
  settings.is_profiling = !scopes.empty();
  epoch_began = Clock::now();
  ++epoch;
}

std::vector<Counters> counters() { return {all.begin(), all.end()}; }

bool ProfileBarriers::are_enabled(std::span<const int> world_ranks) {
  if (epoch_ == epoch) return are_enabled_;
  epoch_ = epoch;
  latest = epoch_began;
  return are_enabled_ = std::ranges::any_of(scopes, [&](const std::vector<int>& scope) {
           return std::ranges::all_of(
               world_ranks, [&](int rank) { return std::ranges::binary_search(scope, rank); });
         });
}

Measurement::Measurement() {
  current = this;
  Wait::is_timed = true;
  Wait::time_idle = {};
}

Measurement::~Measurement() {
  current = nullptr;
  Wait::is_timed = false;
}

void Measurement::record(const Call& call, std::size_t bytes,
                         std::span<const int> world_ranks) const {
  using Seconds = std::chrono::duration<double>;
  const Clock::duration not_moving = barrier ? barrier->ended - barrier->began : Wait::time_idle;
  const Clock::duration moving = Clock::now() - began_ - not_moving;
  Counters& totals = counters_for(call);
  ++totals.calls;
  totals.bytes += bytes;
  totals.moving += Seconds(moving).count();
  totals.waiting += Seconds(barrier ? barrier->waited : not_moving).count();
  // Without a barrier, blame the peer of the call, but only if the call was mostly spent waiting.
  const int last = barrier ? barrier->last : not_moving > moving ? journal::state.peer.load() : -1;
  if (last >= 0) ++totals.last[world_ranks[last]];
}

}  // namespace mpijax::profile
