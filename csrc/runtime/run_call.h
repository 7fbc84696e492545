#pragma once

#include <chrono>
#include <iomanip>

#include "base/settings.h"
#include "runtime/communicator.h"

namespace mpijax {

// What the log and the profile say about a call.
struct Usage {
  std::size_t bytes = 0;
  std::string transport = transport_name(TransportKind::kMpi);
};

// Does the work of one of the program's calls, which fills in `usage`, under guard and on record.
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
