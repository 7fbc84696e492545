// Implements the accounts of MPI traffic, and the search for stray messages.
#include "mpi/traffic.h"

#include <algorithm>
#include <thread>

#include "base/buffer.h"
#include "base/hash.h"
#include "mpi/api.h"
#include "mpi/message.h"

namespace mpijax::mpi {

void Traffic::count_collective(const Group& group, std::uint64_t signature) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  const std::uint64_t number = collectives.load(kRelaxed) + 1;
  collectives.store(number, kRelaxed);
  // Rank 0 subtracts what all the other ranks add. The hash is odd, so that it is never zero.
  const std::uint64_t weight = group.rank == 0 ? 1 - group.size : 1;
  const std::uint64_t term = weight * (combine_hashes(signature, number) | 1);
  collective_balance.store((collective_balance.load(kRelaxed) + term) % kModulus, kRelaxed);
}

void Traffic::reset() {
  collectives = collective_balance = 0;
  message_balance = comparisons = 0;
  test_comparison = nullptr;
}

OwnedComm::OwnedComm(const Group& parent, int color, int key, int rank, int size)
    : group_{{}, rank, size, traffic_.get()}, is_member_(color != constants.undefined) {
  check_creation(Comm_split.unchecked(parent.comm, color, key, &group_.comm), Comm_split.name);
  parent.traffic->children.push_back({is_member_ ? group_ : Group{{}, 0, 0}, traffic_});
}

OwnedComm::~OwnedComm() {
  if (is_member_ && !traffic_->must_leak) Comm_free.unchecked(&group_.comm);
}

bool find_strays(const Group& group, Handle fresh) {
  const std::vector<Traffic::Child>& children = group.traffic->children;
  // A rank may have failed before it created its last child.
  std::int64_t most[] = {std::ssize(children)};
  maximise(fresh, most);
  std::vector<std::int64_t> sums(2 * most[0] + 1);
  for (std::size_t i = 0; i < children.size(); ++i) {
    sums[2 * i] = static_cast<std::int64_t>(children[i].traffic->collective_balance);
    sums[2 * i + 1] = children[i].traffic->message_balance;
  }
  sums.back() = static_cast<std::int64_t>(group.traffic->collective_balance);
  Allreduce(constants.in_place, sums.data(), static_cast<int>(sums.size()), constants.int64,
            constants.sum, fresh);
  for (std::size_t i = 0; i < children.size(); ++i) {
    children[i].traffic->must_leak = sums[2 * i] % Traffic::kModulus != 0;
    if (sums[2 * i + 1] != 0) discard_messages(children[i].group);
  }
  return sums.back() % Traffic::kModulus != 0;
}

// Each rank sends every rank an end marker, and then receives until it has every rank's marker. MPI
// keeps the messages between two ranks in order, so no earlier message remains.
void discard_messages(const Group& group) {
  const int end_tag = constants.tag_ub;
  std::vector<Handle> markers(group.size);
  for (int rank = 0; rank < group.size; ++rank)
    Isend(nullptr, 0, constants.byte, rank, end_tag, group.comm, &markers[rank]);
  const auto poll = [](auto is_done) {
    for (int flag = 0; is_done(&flag), !flag;) std::this_thread::yield();
  };
  const auto finish = [&](Handle& request) {
    Status ignored;
    poll([&](int* flag) { Test(&request, flag, &ignored); });
  };
  for (int rank = 0; rank < group.size; ++rank) {
    Status status;
    do {
      poll([&](int* flag) { Iprobe(rank, constants.any_tag, group.comm, flag, &status); });
      std::int64_t bytes = 0;
      Get_elements_x(&status, constants.byte, &bytes);
      const Buffer buffer = allocate(bytes);
      const Span whole{buffer.get(), static_cast<std::size_t>(bytes)};
      const Message message({&whole, 1});
      Handle request;
      Irecv(message.data, message.count, message.type, rank, status.tag(), group.comm, &request);
      finish(request);
    } while (status.tag() != end_tag);
  }
  std::ranges::for_each(markers, finish);
}

}  // namespace mpijax::mpi
