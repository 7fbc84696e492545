#pragma once

#include <chrono>
#include <iomanip>

#include "base/settings.h"
#include "runtime/communicator.h"

namespace mpijax {

// What the log says about a call.
struct Usage {
  std::size_t bytes = 0;
  std::string transport = "mpi";
};

// Does the work of one of the program's calls, which fills in `usage`, under guard and in the log.
template <class Work>
void run_call(Communicator& comm, const Call& call, const Usage& usage, Work work) {
  if (!settings.log) return comm.guard(call, work);
  const auto start = std::chrono::steady_clock::now();
  comm.guard(call, work);
  const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
  say("rank ", comm.group.rank, comm.id ? " of " + name_communicator(comm.id) : "", ": ", call.what,
      " at ", call.site, ": ", usage.bytes, " bytes, ", usage.transport, ", ", std::fixed,
      std::setprecision(1), taken.count(), " us");
}

}  // namespace mpijax
