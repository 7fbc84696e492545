// The watchdog is a thread that monitors the call in progress, so that a rank never hangs silently.
//
// It warns about a long wait or a likely deadlock. It stops a call that has timed out, was
// interrupted, is in a certain deadlock, or waits for a rank that has exited or is out of step. If
// the call cannot be stopped because it is blocked inside MPI, the watchdog ends the job. Time in
// which the process is suspended counts toward none of its limits.
#pragma once

namespace mpijax::watchdog {

// Starts the thread, unless it is already running.
void start();

// Marks the start-up phase, in which ranks wait for each other to start mpijax. A wait in this
// phase is reported early, with advice for jobs in which only some ranks use mpijax.
void set_joining(bool joining);

// Installs a SIGINT handler that stops the call in progress if it is stuck, and then runs Python's
// handler. Python's handler only sets a flag, which the main thread cannot read while it waits for
// a call. Later calls are not stopped, because they may be saving a checkpoint.
void hook_ctrl_c();

// While `interrupted` is set, the watchdog stops any call that is stuck.
void set_interrupted(bool interrupted);

}  // namespace mpijax::watchdog
