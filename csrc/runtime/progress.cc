#include "runtime/progress.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <thread>
#include <utility>

#include "base/error.h"
#include "journal/journal.h"
#include "journal/names.h"
#include "mpi/api.h"

namespace mpijax::progress {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The thread shares a core with the computation, so it polls only while that moves data. A socket's
// buffer outlasts the shortest nap.
constexpr std::chrono::microseconds kShortestNap = 500us, kLongestNap = 8ms;
constexpr int kIdlePolls = 8;

// Never destroyed, since the thread runs until the end.
auto& tasks = *new std::list<Task*>;
auto& news = *new std::condition_variable;
bool is_asleep = false;
std::chrono::microseconds nap = kShortestNap;

}  // namespace

class Thread {
 public:
  [[noreturn]] void run() {
    pthread_setname_np(pthread_self(), "mpijax-progress");
    for (std::unique_lock lock(mutex);;) {
      is_asleep = true;
      news.wait(lock, [] { return !tasks.empty(); });
      is_asleep = false;
      while (!tasks.empty()) {
        const auto length = std::exchange(nap, std::min(nap + nap / 16, kLongestNap));
        lock.unlock();
        std::this_thread::sleep_for(length);
        lock.lock();
        poll_while_it_helps(lock);
      }
    }
  }

 private:
  // MPI does not say whether a poll has moved anything, but one that has takes much longer. The
  // first after a nap is slow anyway.
  void poll_while_it_helps(std::unique_lock<std::mutex>& lock) {
    for (int idle = 0, polls = 0; idle < kIdlePolls && !tasks.empty(); ++idle, ++polls) {
      const auto start = Clock::now();
      tasks.splice(tasks.end(), tasks, tasks.begin());
      tasks.back()->step();
      const auto taken = Clock::now() - start;
      quickest_ = std::min<Clock::duration>(quickest_ + quickest_ / 64, taken);
      if (polls != 0 && taken > 3 * quickest_ + 2us) {
        idle = 0;
        nap = kShortestNap;
      }
      lock.unlock();
      // The call may want the mutex, and a wait polls by itself.
      if (journal::state.busy) std::this_thread::yield();
      lock.lock();
    }
  }

  Clock::duration quickest_ = 1ms;
};

void Task::step() {
  if (has_finished_ || failure_) return;
  try {
    has_finished_ = advance();
  } catch (...) {
    failure_ = std::current_exception();
  }
  if (has_finished_ || failure_) leave_list();
}

bool Task::test() {
  const std::lock_guard lock(mutex);
  step();
  if (failure_) std::rethrow_exception(failure_);
  return has_finished_;
}

void Task::keep_moving() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (mpi::constants.takes_threads) return std::thread([] { Thread().run(); }).detach();
    say("on ", name_self(),
        " requests move only during other calls, not during computation, since MPI was not started "
        "with MPI_THREAD_MULTIPLE");
  });
  const std::lock_guard lock(mutex);
  place_ = tasks.insert(tasks.end(), this);
  nap = kShortestNap;
  if (is_asleep) news.notify_one();
}

void Task::leave_alone() {
  const std::lock_guard lock(mutex);
  leave_list();
}

void Task::leave_list() {
  if (place_) tasks.erase(*std::exchange(place_, std::nullopt));
}

}  // namespace mpijax::progress
