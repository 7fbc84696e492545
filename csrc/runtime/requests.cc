#include "runtime/requests.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <numeric>

#include "base/error.h"
#include "journal/wait.h"

namespace mpijax::requests {
namespace {

class Messaging : public Request {
 public:
  Messaging(const Communicator& comm, const Call& call, mpi::Transfer::Mode mode, Buffer buffer,
            std::size_t bytes, mpi::Envelope envelope)
      : Request(comm, call),
        receives_(mode == mpi::Transfer::kReceive),
        buffer_(std::move(buffer)),
        whole_{buffer_.get(), bytes},
        transfer_(mode, comm.message_comm, {&whole_, 1}, envelope) {}

  void cancel() override {
    const std::lock_guard lock(progress::mutex);
    transfer_.cancel();
  }
  void announce() const override {
    const std::lock_guard lock(progress::mutex);
    transfer_.announce();
  }

  mpi::Envelope deliver(std::span<const Span> results, const Copy& copy) override {
    if (!receives_) return {};
    const mpi::Envelope from = transfer_.checked();
    if (from.peer == mpi::constants.proc_null) std::fill_n(whole_.data, whole_.bytes, std::byte{});
    unpack(whole_.data, results, copy);
    return from;
  }

 private:
  bool advance() override { return transfer_.test(); }

  bool receives_;
  Buffer buffer_;
  Span whole_;
  mpi::Transfer transfer_;
};

class Reducing : public Request {
 public:
  Reducing(Communicator& comm, const Call& call, std::span<const Leaf> leaves, const Copy& copy)
      : Request(comm, call),
        call_{what, site, call.signature},
        leaves_(leaves.begin(), leaves.end()),
        collective_{.kind = Kind::kAllreduce, .call = &call_, .leaves = leaves_} {
    for (Leaf& leaf : leaves_) {
      leaf.out = buffers_.emplace_back(allocate(leaf.row_bytes)).get();
      copy(leaf.out, leaf.in, leaf.row_bytes);
      leaf.in = leaf.out;
      result_bytes.push_back(leaf.row_bytes);
    }
    turn_ = comm.desync.enter_collective();
    const std::lock_guard lock(progress::mutex);
    work_ = comm.start(collective_);
  }

  bool is_collective() const override { return true; }

  void announce() const override { journal::await(journal::kAllRanks, turn_); }

  mpi::Envelope deliver(std::span<const Span> results, const Copy& copy) override {
    for (std::size_t i = 0; i < results.size(); ++i)
      copy(results[i].data, leaves_[i].out, results[i].bytes);
    return {};
  }

 private:
  bool advance() override { return work_->test(); }

  Call call_;
  std::vector<Leaf> leaves_;
  std::vector<Buffer> buffers_;
  Collective collective_;
  WorkPtr work_;
  std::uint64_t turn_;
};

// Never destroyed: MPI may use a request's memory until it shuts down.
auto& table = *new std::map<std::int64_t, std::unique_ptr<Request>>;
auto& detached = *new std::vector<std::unique_ptr<Request>>;
auto& stranded = *new std::vector<std::unique_ptr<Request>>;  // collectives that may never finish
auto& running = *new std::deque<std::int64_t>;                // collectives, the oldest first
std::int64_t next_id = 1;  // a handle of zeros must name no request

std::string describe(const Request& request) { return text(request.what, " at ", request.site); }

bool is_over(Request& request) {
  try {
    return request.test();
  } catch (const Error&) {  // its own wait raises that
    return true;
  }
}

bool has_finished(std::int64_t id) {
  const auto entry = table.find(id);
  return entry == table.end() || is_over(*entry->second);
}

// MPICH walks over all unfinished collectives at each poll, so a rank that has many waits for the
// oldest. The others may start that only after this rank has gone on, so it gives up once.
void limit_running() {
  constexpr std::size_t kMost = 32;
  static std::int64_t given_up = 0;
  for (; running.size() > kMost; running.pop_front()) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(150);
    for (Wait wait(Wait::kForMessage); !has_finished(running.front()); wait.pause()) {
      if (std::chrono::steady_clock::now() > deadline) given_up = running.front();
      if (given_up == running.front()) return;
    }
  }
}

}  // namespace

std::unique_ptr<Request> send(const Communicator& comm, const Call& call,
                              std::span<const Span> leaves, mpi::Envelope to, const Copy& copy) {
  if (to.peer == mpi::constants.proc_null) leaves = {};
  const std::size_t bytes = total_bytes(leaves);
  Buffer buffer = allocate(bytes);
  std::byte* at = buffer.get();
  for (const Span& leaf : leaves) {
    copy(at, leaf.data, leaf.bytes);
    at += leaf.bytes;
  }
  return std::make_unique<Messaging>(comm, call, mpi::Transfer::kSend, std::move(buffer), bytes,
                                     to);
}

std::unique_ptr<Request> receive(const Communicator& comm, const Call& call,
                                 std::vector<std::size_t> leaf_bytes, mpi::Envelope from) {
  const std::size_t bytes = std::accumulate(leaf_bytes.begin(), leaf_bytes.end(), std::size_t{0});
  auto request = std::make_unique<Messaging>(comm, call, mpi::Transfer::kReceive, allocate(bytes),
                                             bytes, from);
  request->result_bytes = std::move(leaf_bytes);
  return request;
}

std::unique_ptr<Request> allreduce(Communicator& comm, const Call& call,
                                   std::span<const Leaf> leaves, const Copy& copy) {
  limit_running();
  return std::make_unique<Reducing>(comm, call, leaves, copy);
}

std::int64_t add(std::unique_ptr<Request> request) {
  if (request->is_collective()) running.push_back(next_id);
  (table[next_id] = std::move(request))->keep_moving();
  return next_id++;
}

Request& find(std::int64_t id) {
  const auto found = table.find(id);
  if (found != table.end()) return *found->second;
  if (0 < id && id < next_id)
    throw RecoverableError(
        "this request has already been waited for, or recover() has dropped it; wait only once");
  throw RecoverableError(
      "this request was not started by isend, irecv or iallreduce in this process");
}

std::unique_ptr<Request> take(std::int64_t id) {
  find(id);
  return std::move(table.extract(id).mapped());
}

void detach(std::unique_ptr<Request> request) {
  detached.push_back(std::move(request));
  sweep();
}

void sweep() {
  std::erase_if(detached, [](const auto& request) { return is_over(*request); });
}

std::vector<std::string> outstanding(const Communicator& comm) {
  std::vector<std::string> found;
  for (const auto& [id, request] : table) {
    if (request->comm_id == comm.id && !comm.desync.has_failed())
      found.push_back(describe(*request));
  }
  return found;
}

void drop(const Communicator& comm) {
  for (auto entry = table.begin(); entry != table.end();) {
    if (entry->second->comm_id != comm.id) {
      ++entry;
      continue;
    }
    std::unique_ptr<Request> request = std::move(table.extract(entry++).mapped());
    request->leave_alone();
    request->cancel();
    (request->is_collective() ? stranded : detached).push_back(std::move(request));
  }
}

std::vector<std::string> abandon() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  std::vector<std::string> found;
  for (auto& [id, request] : table) {
    found.push_back(describe(*request));
    try {
      request->cancel();
      Wait wait(Wait::kForMessage);
      while (!request->test() && std::chrono::steady_clock::now() < deadline) wait.pause();
    } catch (const Error&) {  // already reported, or of interest to nobody
    }
    request->leave_alone();
    detached.push_back(std::move(request));
  }
  table.clear();
  return found;
}

}  // namespace mpijax::requests
