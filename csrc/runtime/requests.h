// Non-blocking calls (isend, irecv and iallreduce), and the table that maps their ids to them.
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

// A function that copies between a request's buffer and XLA's buffers, which may be on a GPU.
using Copy = std::function<void(void* to, const void* from, std::size_t bytes)>;

// A Request is a non-blocking call in flight. It owns a copy of its data, because XLA may move or
// reuse a buffer before the wait.
//
// The table owns a request from `add` until `take`. Only the call in progress uses the table; the
// progress thread only polls the requests.
class Request : public progress::Task {
 public:
  Request(const Communicator& comm, const Call& call)
      : comm_id(comm.id), what(call.what), site(call.site) {}

  // Cancels the request if it is a receive.
  virtual void cancel() {}
  virtual bool is_collective() const { return false; }
  // Tells the watchdog which ranks a wait for this request depends on.
  virtual void announce() const = 0;

  // Copies the data of a finished request to `results`, whose sizes must be `result_bytes`. For a
  // receive, returns the message's source and tag.
  virtual mpi::Envelope deliver(std::span<const Span> results, const Copy& copy) = 0;

  const std::int64_t comm_id;
  const std::string what, site;
  std::vector<std::size_t> result_bytes;
};

namespace requests {

// These three functions start a request. `copy` reads the operands.
std::unique_ptr<Request> send(const Communicator& comm, const Call& call,
                              std::span<const Span> leaves, mpi::Envelope to, const Copy& copy);
std::unique_ptr<Request> receive(const Communicator& comm, const Call& call,
                                 std::vector<std::size_t> leaf_bytes, mpi::Envelope from);
std::unique_ptr<Request> allreduce(Communicator& comm, const Call& call,
                                   std::span<const Leaf> leaves, const Copy& copy);

// Stores a request, starts polling it in the background, and returns its id.
std::int64_t add(std::unique_ptr<Request> request);
// `find` looks a request up, and `take` also removes it. Both throw for an unknown id.
Request& find(std::int64_t id);
std::unique_ptr<Request> take(std::int64_t id);

// Keeps a send that will never be waited for alive until it finishes.
void detach(std::unique_ptr<Request> request);
// Frees the detached requests that have finished. A send to this rank itself finishes once it has
// been received.
void free_finished();

// Describes the requests of `comm` that have not been waited for. Returns none after `comm` has
// failed, because they can no longer be waited for.
std::vector<std::string> outstanding(const Communicator& comm);

// Cancels the receives of `comm`, and removes all its requests from the table. Here and in
// `abandon`, a request's buffers live on for as long as MPI may use them.
void drop(const Communicator& comm);

// Empties the table at exit, and returns one description for each source line that had requests in
// it. Receives are cancelled, and the other requests get one second in total to finish.
std::vector<std::string> abandon();

}  // namespace requests
}  // namespace mpijax
