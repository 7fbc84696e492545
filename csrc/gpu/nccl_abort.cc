// Implements the threads that abort NCCL communicators.
#include "gpu/nccl_abort.h"

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

namespace mpijax::gpu::nccl {
namespace {

// From this version, ncclCommAbort inside a group only stops the kernels, and ncclGroupEnd frees
// the resources of all the group's communicators concurrently.
constexpr int kAbortsInGroups = 22200;

std::atomic<int> running_threads{0};

// Each group gets a new thread, so that a group that is blocked does not delay a later group.
void start_thread(std::vector<ncclComm*> group) {
  ++running_threads;
  std::thread([group = std::move(group)] {
    const bool has_several = group.size() > 1;
    if (has_several) ncclGroupStart.address();
    for (ncclComm* const comm : group) ncclCommAbort.address(comm);
    if (has_several) ncclGroupEnd.address();
    --running_threads;
  }).detach();
}

}  // namespace

void abort_in_background(std::vector<ncclComm*> comms) {
  if (comms.size() > 1 && version() >= kAbortsInGroups) return start_thread(std::move(comms));
  for (ncclComm* const comm : comms) start_thread({comm});
}

void wait_for_aborts(const std::function<void()>& pause) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  while (running_threads != 0 && std::chrono::steady_clock::now() < deadline) pause();
}

}  // namespace mpijax::gpu::nccl
