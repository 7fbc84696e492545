// A thread that watches the call in progress, so that a wait is never silent. It reports a long
// one, and stops one that has timed out, was interrupted, or waits for a rank that is gone. A call
// that cannot be stopped, because it is inside MPI, ends the job.
#pragma once

namespace mpijax::watchdog {

void start(int world_rank, bool watch_ctrl_c);

// Ends the whole job, now or after a delay in seconds.
[[noreturn]] void abort_job(int status);
void abort_job_after(double seconds, int status);

}  // namespace mpijax::watchdog
