// A thread that watches the call in progress, so that a wait is never silent. It reports a long
// one, and stops one that has timed out, was interrupted, is in a deadlock, or waits for a rank
// that is gone or out of step. A call that cannot be stopped, because it is inside MPI, ends the
// job.
#pragma once

namespace mpijax::watchdog {

void start();

// While set, a wait is reported early, with advice for ranks that do not all start mpijax.
void set_joining(bool joining);

// Python's handler for Ctrl-C only sets a flag, which nobody reads while the main thread waits for
// a call. This puts one in front of it that stops the call in progress if it is stuck. Later calls
// go on, since they may be saving a checkpoint.
void hook_ctrl_c();

// While set, any call that is stuck is stopped.
void set_interrupted(bool interrupted);

}  // namespace mpijax::watchdog
