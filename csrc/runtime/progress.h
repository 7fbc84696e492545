// The progress thread, which polls non-blocking requests while the rank computes. MPI moves data
// only while it is polled. The thread sleeps when there are no requests, and stops polling for good
// before MPI is finalized; see mpi/background.h.
#pragma once

#include <exception>
#include <list>
#include <mutex>
#include <optional>

namespace mpijax::progress {

// Guards the list of tasks, and everything that a task has handed to MPI.
inline std::mutex& mutex = *new std::mutex;

// A Task is a non-blocking operation that both its owner and the progress thread can poll. The
// thread does not own the task, and drops it from its list when the task finishes or fails.
class Task {
 public:
  // Before destruction, a task that is polled in the background must have finished or failed, or
  // `stop_background_polling` must have been called.
  virtual ~Task() = default;

  // Makes progress, and returns whether the task has finished. After a failure, every call rethrows
  // that failure.
  bool test();

  // Adds the task to the progress thread's list. The first call starts the thread, or warns if MPI
  // does not allow threads.
  void start_background_polling();
  void stop_background_polling();

 protected:
  // Makes progress, and returns whether the task has finished. This is called with the mutex held,
  // on any thread.
  virtual bool advance() = 0;

 private:
  friend class Thread;
  // These two methods require the mutex.
  void step();
  void unlist();

  bool has_finished_ = false;
  std::exception_ptr failure_;
  std::optional<std::list<Task*>::iterator> place_;
};

}  // namespace mpijax::progress
