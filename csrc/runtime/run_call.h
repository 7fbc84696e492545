// The common entry point of the program's calls, which adds logging and profiling.
#pragma once

#include <chrono>
#include <iomanip>

#include "base/settings.h"
#include "runtime/communicator.h"

namespace mpijax {

// The size and transport of a call, for the log and the profile.
struct Usage {
  std::size_t bytes = 0;
  std::string transport = transport_name(TransportKind::kMpi);
};

// Runs `work` inside `comm.guard`, and logs and profiles the call if that is enabled. `usage` is
// read afterwards, so `work` may fill it in.
template <class Work>
void run_call(Communicator& comm, const Call& call, const Usage& usage, Work work) {
  if (!settings.log && !settings.is_profiling) return comm.guard(call, work);
  const auto start = settings.log ? profile::Clock::now() : profile::Clock::time_point{};
  comm.guard(call, [&] {
    if (!settings.is_profiling) return work();
    profile::Measurement measurement;
    work();
    measurement.record(call, usage.bytes, comm.membership.world_ranks);
  });
  if (!settings.log) return;
  const std::chrono::duration<double, std::micro> taken = profile::Clock::now() - start;
  say("rank ", comm.group.rank, comm.id ? " of " + name_communicator(comm.id) : "", ": ", call.what,
      " at ", call.site, ": ", usage.bytes, " bytes, ", usage.transport, ", ", std::fixed,
      std::setprecision(1), taken.count(), " us");
}

}  // namespace mpijax
