// Implements the requests for messages and allreduces, and the table that owns them.
#include "runtime/requests.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "journal/wait.h"

namespace mpijax::requests {
namespace {

// A send or receive whose leaves are concatenated in one buffer.
class MessageRequest : public Request {
 public:
  MessageRequest(const Communicator& comm, const Call& call, mpi::Transfer::Mode mode,
                 Buffer buffer, std::size_t bytes, mpi::Envelope envelope)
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

// An allreduce that works in place on copies of its leaves.
class AllreduceRequest : public Request {
 public:
  AllreduceRequest(Communicator& comm, const Call& call, std::span<const Leaf> leaves,
                   const Copy& copy)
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
    sequence_number_ = comm.desync.enter_collective();
    const std::lock_guard lock(progress::mutex);
    try {
      work_ = comm.start(collective_);
    } catch (const Error&) {
      // MPI may have started on some of the leaves, so their buffers are leaked on purpose.
      for (Buffer& buffer : buffers_) static_cast<void>(buffer.release());
      throw;
    }
  }

  bool is_collective() const override { return true; }

  void announce() const override { journal::await(journal::kAllRanks, sequence_number_); }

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
  std::uint64_t sequence_number_;
};

// These containers are never destroyed, because MPI may use a request's buffer until it is
// finalized.
auto& table = *new std::map<std::int64_t, std::unique_ptr<Request>>;
auto& detached = *new std::vector<std::unique_ptr<Request>>;
// Collectives that were given up before they had finished. MPI cannot cancel a collective, and may
// write to its buffers even after the request has failed, so these requests are never freed.
auto& dropped_collectives = *new std::vector<std::unique_ptr<Request>>;
auto& running = *new std::deque<std::int64_t>;  // Ids of collectives, oldest first.
std::int64_t next_id = 1;  // Ids start at 1, so that a zeroed handle is invalid.

std::string describe(const Request& request) { return text(request.what, " at ", request.site); }

// Describes the first request in the table from each source line, and counts the others.
std::vector<std::string> describe_by_site() {
  std::map<std::string_view, std::size_t> counts;
  std::vector<const Request*> firsts;
  for (const auto& [id, request] : table) {
    if (counts[request->site]++ == 0) firsts.push_back(request.get());
  }
  std::vector<std::string> lines;
  for (const Request* first : firsts) {
    const std::size_t others = counts[first->site] - 1;
    lines.push_back(describe(*first) +
                    (others ? text(", nor for ", others, " more from that line") : ""));
  }
  return lines;
}

// Polls the request, and returns whether it has finished or failed.
bool has_ended(Request& request) {
  try {
    return request.test();
  } catch (const Error&) {  // The wait for this request raises the error.
    return true;
  }
}

bool has_finished(std::int64_t id) {
  const auto entry = table.find(id);
  return entry == table.end() || has_ended(*entry->second);
}

// Polls the request, and returns whether it has finished without an error.
bool has_succeeded(Request& request) {
  try {
    return request.test();
  } catch (const Error&) {
    return false;
  }
}

// Gives up a request from the table, and keeps its buffers alive for as long as MPI may use them.
void give_up(std::unique_ptr<Request> request) {
  request->stop_background_polling();
  if (!request->is_collective()) return detached.push_back(std::move(request));
  if (!has_succeeded(*request)) dropped_collectives.push_back(std::move(request));
}

// Waits for the oldest collectives while too many are running, because MPICH visits every
// unfinished collective in each poll. Other ranks might start the oldest collective only after this
// rank has continued, so the wait times out, and is not repeated for that collective.
void limit_running() {
  constexpr std::size_t kMaxRunning = 32;
  static std::int64_t timed_out_id = 0;
  for (; running.size() > kMaxRunning; running.pop_front()) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(150);
    for (Wait wait(Wait::kForMessage); !has_finished(running.front()); wait.pause()) {
      if (std::chrono::steady_clock::now() > deadline) timed_out_id = running.front();
      if (timed_out_id == running.front()) return;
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
  return std::make_unique<MessageRequest>(comm, call, mpi::Transfer::kSend, std::move(buffer),
                                          bytes, to);
}

std::unique_ptr<Request> receive(const Communicator& comm, const Call& call,
                                 std::vector<std::size_t> leaf_bytes, mpi::Envelope from) {
  const std::size_t bytes = std::accumulate(leaf_bytes.begin(), leaf_bytes.end(), std::size_t{0});
  auto request = std::make_unique<MessageRequest>(comm, call, mpi::Transfer::kReceive,
                                                  allocate(bytes), bytes, from);
  request->result_bytes = std::move(leaf_bytes);
  return request;
}

std::unique_ptr<Request> allreduce(Communicator& comm, const Call& call,
                                   std::span<const Leaf> leaves, const Copy& copy) {
  limit_running();
  return std::make_unique<AllreduceRequest>(comm, call, leaves, copy);
}

std::int64_t add(std::unique_ptr<Request> request) {
  if (request->is_collective()) running.push_back(next_id);
  (table[next_id] = std::move(request))->start_background_polling();
  return next_id++;
}

Request& find(std::int64_t id) {
  const auto found = table.find(id);
  if (found != table.end()) return *found->second;
  if (0 < id && id < next_id)
    throw RecoverableError(
        "this request has already been waited for, or recover() has dropped it; wait only once");
  throw RecoverableError(
      "this request was not started by isend, irecv or iallreduce in this process; pass a request "
      "that one of them returned");
}

std::unique_ptr<Request> take(std::int64_t id) {
  find(id);
  return std::move(table.extract(id).mapped());
}

void detach(std::unique_ptr<Request> request) {
  detached.push_back(std::move(request));
  free_finished();
}

void free_finished() {
  std::erase_if(detached, [](const auto& request) { return has_ended(*request); });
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
    entry->second->cancel();
    give_up(std::move(table.extract(entry++).mapped()));
  }
  free_finished();
}

std::vector<std::string> abandon() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  std::vector<std::string> found = describe_by_site();
  for (auto& [id, request] : table) {
    request->cancel();
    while (!has_ended(*request) && std::chrono::steady_clock::now() < deadline)
      std::this_thread::yield();
    give_up(std::move(request));
  }
  table.clear();
  return found;
}

}  // namespace mpijax::requests
