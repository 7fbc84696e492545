// Accounts for the traffic on mpijax's MPI communicators, to tell which of them may be freed.
//
// A collective that only some ranks have made leaves stray messages in its MPI communicator, and
// MPI has no way to remove them. If that communicator were freed, MPI would reuse its context and
// deliver the messages to a later communicator. Such a communicator must be leaked instead. But MPI
// libraries allow only a limited number of communicators, so all others must be freed.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "base/group.h"

namespace mpijax::mpi {

// What this rank has done on one MPI communicator.
//
// The two balances add up to zero over the ranks if all ranks have made the same collectives, and
// if every message has been received. The collectives that set up a transport are not counted,
// because no rank can finish them alone. The progress thread may count concurrently with a reader.
struct Traffic {
  // The balance of collectives is kept modulo this number, so that its sum cannot overflow.
  static constexpr std::uint64_t kModulus = std::uint64_t{1} << 40;

  // Counts a collective that this rank of `group` is about to enter or start.
  void count_collective(const Group& group, std::uint64_t signature);
  // Clears the counters, for a communicator that is new or has no stray messages.
  void reset();

  std::atomic<std::uint64_t> collectives{0}, collective_balance{0};
  // The number of point-to-point messages sent, minus the number received.
  std::atomic<std::int64_t> message_balance{0};

  // The blocking comparisons of transport/checked.cc are counted apart, because a recovery can
  // complete a comparison. `test_comparison` polls a comparison whose wait was stopped.
  std::int64_t comparisons = 0;
  std::function<bool()> test_comparison;

  // A communicator that an OwnedComm has split off this communicator.
  struct Child {
    Group group;  // Its size is 0 if this rank is no member.
    std::shared_ptr<Traffic> traffic;
  };
  // The list is in the order of creation, which is the same on all ranks.
  std::vector<Child> children;
  // Tells the OwnedComm of this communicator not to free it.
  bool must_leak = false;
};

// A communicator that the constructor creates with MPI_Comm_split. The destructor frees it, unless
// its Traffic has `must_leak` set.
class OwnedComm {
 public:
  // Collective over `parent`. With the color `constants.undefined`, this rank gets no communicator.
  // `rank` and `size` are those that this process has in the new communicator.
  OwnedComm(const Group& parent, int color, int key, int rank, int size);
  OwnedComm(const OwnedComm&) = delete;
  ~OwnedComm();
  const Group& group() const { return group_; }

 private:
  std::shared_ptr<Traffic> traffic_ = std::make_shared<Traffic>();
  Group group_;
  bool is_member_;
};

// Finds the stray messages in `group` and its children. Discards the children's point-to-point
// messages, sets `must_leak` for the children with stray messages of collectives, and returns
// whether `group` itself has any. Collective over `fresh`, an unused communicator of the same
// ranks.
bool find_strays(const Group& group, Handle fresh);

// Receives and discards all point-to-point messages that are in flight on `group`. Collective. No
// rank may have a pending receive.
void discard_messages(const Group& group);

}  // namespace mpijax::mpi
