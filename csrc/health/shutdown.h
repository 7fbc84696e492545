// The last steps of a rank's shutdown, which run after Python has shut down. The earlier steps are
// in mpijax/_lifecycle.py.
//
// Without this code, a failed rank would wait in MPI_Finalize for ranks that are waiting for it in
// a call. A failed rank therefore aborts the job. It first lets its own shutdown finish, and that
// of any other rank that is shutting down, so that they can save their work.
#pragma once

#include <string_view>

#include "base/group.h"

namespace mpijax::shutdown {

// Registers the exit handler. `finalize` tells whether mpijax must call MPI_Finalize.
// `mpi4py_finalizes` tells whether mpi4py will call it, which happens before the C library passes
// the exit status to the handler.
void prepare(bool finalize, bool mpi4py_finalizes);

// Enables the exit barrier. `comm` is a duplicate of the world communicator, on which that barrier
// is the only collective. `all_ranks_are_local` tells whether the status table covers all its
// ranks.
void join(mpi::Handle comm, bool all_ranks_are_local);

// Records that Python has begun to shut down. Unless `may_abort` is set, a nonzero exit status does
// not abort the job.
void begin(bool may_abort);

// Records that this rank has failed, and makes sure that the job ends within settings.exit_grace
// seconds. `how` is text for the message, such as "raised KeyError". Only the first failure counts.
void fail(int status, std::string_view how);

// Waits until all ranks have run their exit handlers, and returns whether none has failed. Returns
// false early if a local rank has failed. Either all ranks call this function once, or none does.
bool all_ranks_exit_cleanly();

// Waits until no other thread of mpijax is inside MPI, and keeps those threads out of MPI from then
// on. A failure then ends the process without MPI_Abort. Calling this function again is harmless.
void keep_threads_out_of_mpi();

// Waits until all ranks are about to finalize MPI, and then calls keep_threads_out_of_mpi(). This
// rank must not communicate afterwards.
void wait_at_exit_barrier();

// Continues the shutdown. Must be called after Python has shut down and before mpi4py's clean-up.
void after_python();

// Aborts the job. The watchdog calls this function when the rank is blocked inside MPI, where the
// call cannot be made to throw.
[[noreturn]] void abort_stuck_rank(int status);

}  // namespace mpijax::shutdown
