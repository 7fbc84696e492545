// Non-blocking calls by id. Each owns its memory, since XLA may move a buffer before the wait.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "mpi/transfer.h"
#include "runtime/communicator.h"
#include "runtime/progress.h"

namespace mpijax {

// Copies between a request's memory and XLA's.
using Copy = std::function<void(void* to, const void* from, std::size_t bytes)>;

class Request : public progress::Task {
 public:
  Request(const Communicator& comm, const Call& call)
      : comm_id(comm.id), what(call.what), site(call.site) {}

  virtual void cancel() {}
  virtual bool is_collective() const { return false; }
  virtual void announce() const = 0;

  // For a finished request: fills `results`, which have `result_bytes`, and says who sent them.
  virtual mpi::Envelope deliver(std::span<const Span> results, const Copy& copy) = 0;

  const std::int64_t comm_id;
  const std::string what, site;
  std::vector<std::size_t> result_bytes;
};

namespace requests {

std::unique_ptr<Request> send(const Communicator& comm, const Call& call,
                              std::span<const Span> leaves, mpi::Envelope to, const Copy& copy);
std::unique_ptr<Request> receive(const Communicator& comm, const Call& call,
                                 std::vector<std::size_t> leaf_bytes, mpi::Envelope from);
std::unique_ptr<Request> allreduce(Communicator& comm, const Call& call,
                                   std::span<const Leaf> leaves, const Copy& copy);

std::int64_t add(std::unique_ptr<Request> request);
Request& find(std::int64_t id);
std::unique_ptr<Request> take(std::int64_t id);

// Keeps a request that nobody will wait for until it is done.
void detach(std::unique_ptr<Request> request);
// Frees those that are done. A message to oneself is, once it has been received.
void sweep();

// Describes the requests of one communicator that have not been waited for, and still can be.
std::vector<std::string> outstanding(const Communicator& comm);

// Cancels its receives, and forgets all its requests.
void drop(const Communicator& comm);

// At exit: describes all such requests, cancels receives, and gives the rest a moment to finish.
std::vector<std::string> abandon();

}  // namespace requests
}  // namespace mpijax
