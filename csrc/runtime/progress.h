// A thread that moves the data of requests while the rank computes. It sleeps when there are none.
#pragma once

#include <exception>
#include <list>
#include <mutex>
#include <optional>

namespace mpijax::progress {

// Held by whoever touches what a task has handed to MPI.
inline std::mutex& mutex = *new std::mutex;

class Task {
 public:
  // It must have finished or failed, or have been left alone.
  virtual ~Task() = default;

  // Moves it along, and says whether it has finished. A failure is thrown again at each call.
  bool test();

  void keep_moving();
  void leave_alone();

 protected:
  // Called under the mutex, on any thread.
  virtual bool advance() = 0;

 private:
  friend class Thread;
  void step();
  void leave_list();

  bool has_finished_ = false;
  std::exception_ptr failure_;
  std::optional<std::list<Task*>::iterator> place_;
};

}  // namespace mpijax::progress
