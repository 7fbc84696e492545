// Implements the progress thread, which adapts its polling rate to whether data is moving.
#include "runtime/progress.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <thread>
#include <utility>

#include "base/error.h"
#include "journal/journal.h"
#include "journal/names.h"
#include "mpi/api.h"
#include "mpi/background.h"
#include "platform/system.h"

namespace mpijax::progress {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The thread shares a core with the computation, so it polls only while polling moves data, and
// sleeps for increasing times otherwise. A socket's buffer holds enough data to last for the
// shortest sleep.
constexpr std::chrono::microseconds kMinSleep = 500us, kMaxSleep = 8ms;
constexpr int kIdlePolls = 8;

// These objects are never destroyed, because the thread may run until the process exits.
auto& tasks = *new std::list<Task*>;
auto& task_added = *new std::condition_variable;
bool is_asleep = false;
std::chrono::microseconds sleep_time = kMinSleep;

}  // namespace

class Thread {
 public:
  void run() {
    platform::name_this_thread("mpijax-progress");
    for (std::unique_lock lock(mutex);;) {
      is_asleep = true;
      task_added.wait(lock, [] { return !tasks.empty(); });
      is_asleep = false;
      while (!tasks.empty()) {
        const auto length =
            std::exchange(sleep_time, std::min(sleep_time + sleep_time / 16, kMaxSleep));
        lock.unlock();
        std::this_thread::sleep_for(length);
        lock.lock();
        if (!poll_until_idle(lock)) return;
      }
    }
  }

 private:
  // Polls the tasks in rotation until kIdlePolls polls in a row have moved no data. MPI does not
  // report whether a poll moved data, but such a poll takes much longer than the fastest recent
  // poll. The first poll after a sleep is always slow, so it does not count. Returns false if the
  // thread may no longer call MPI.
  bool poll_until_idle(std::unique_lock<std::mutex>& lock) {
    for (int idle = 0, polls = 0; idle < kIdlePolls && !tasks.empty(); ++idle, ++polls) {
      const std::optional<Clock::duration> taken = poll_next_task();
      if (!taken) return false;
      fastest_poll_ = std::min(fastest_poll_ + fastest_poll_ / 64, *taken);
      if (polls != 0 && *taken > 3 * fastest_poll_ + 2us) {
        idle = 0;
        sleep_time = kMinSleep;
      }
      lock.unlock();
      // Yield to a call in progress, which may need the mutex, and which polls by itself if it is
      // waiting.
      if (journal::state.busy) std::this_thread::yield();
      lock.lock();
    }
    return true;
  }

  // Returns how long the poll took, or nothing if the thread may no longer call MPI.
  static std::optional<Clock::duration> poll_next_task() {
    const mpi::BackgroundAccess access;
    if (!access) return {};
    const auto start = Clock::now();
    tasks.splice(tasks.end(), tasks, tasks.begin());
    tasks.back()->step();
    return Clock::now() - start;
  }

  Clock::duration fastest_poll_ = 1ms;
};

void Task::step() {
  if (has_finished_ || failure_) return;
  try {
    has_finished_ = advance();
  } catch (...) {
    failure_ = std::current_exception();
  }
  if (has_finished_ || failure_) unlist();
}

bool Task::test() {
  const std::lock_guard lock(mutex);
  step();
  if (failure_) std::rethrow_exception(failure_);
  return has_finished_;
}

void Task::start_background_polling() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (mpi::constants.thread_multiple) return std::thread([] { Thread().run(); }).detach();
    say("on ", name_self(),
        " requests move only during other calls, not during computation, since MPI was not started "
        "with MPI_THREAD_MULTIPLE. Initialise MPI with that thread level to overlap communication "
        "and computation.");
  });
  const std::lock_guard lock(mutex);
  place_ = tasks.insert(tasks.end(), this);
  sleep_time = kMinSleep;
  if (is_asleep) task_added.notify_one();
}

void Task::stop_background_polling() {
  const std::lock_guard lock(mutex);
  unlist();
}

void Task::unlist() {
  if (place_) tasks.erase(*std::exchange(place_, std::nullopt));
}

}  // namespace mpijax::progress
