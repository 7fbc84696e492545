// The end of a rank, from the point where Python can no longer see to it. The steps before that are
// in mpijax/_lifecycle.py.
//
// Left alone, a rank that has failed would wait in MPI_Finalize for ranks that are waiting for it.
// So it ends the job, but only once it and any others that are on their way out have shut down.
#pragma once

#include <string_view>

#include "base/group.h"

namespace mpijax::shutdown {

// `finalize` says that MPI is ours to finalize. `mpi4py_finalizes` says that it will do so before
// the C library tells us the exit status.
void prepare(bool finalize, bool mpi4py_finalizes);

// `comm` is a duplicate of the world on which the exit_barrier is the only collective.
// `sees_everyone` says that status_table.h knows about all of them.
void join(mpi::Handle comm, bool sees_everyone);

// Python is shutting down. Without `may_abort`, no status ends the job.
void begin(bool may_abort);

// This rank has failed, so the job ends within settings.exit_grace. `how` is like "raised
// KeyError".
void fail(int status, std::string_view how);

// Waits until all ranks are about to finalize MPI, which this one must not use afterwards.
void wait_at_exit_barrier();

// To be called when Python has shut down, before mpi4py's own clean-up.
void after_python();

// From the watchdog, for a rank that is stuck inside MPI.
[[noreturn]] void give_up(int status);

}  // namespace mpijax::shutdown
