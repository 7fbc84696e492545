// The handlers of point-to-point calls and of non-blocking requests.
#include <algorithm>

#include "handlers/operations.h"
#include "journal/wait.h"
#include "runtime/requests.h"

namespace mpijax::operations {
namespace {

using mpi::constants;
using mpi::Envelope;
using mpi::Transfer;

// Returns the value of a control operand, such as a peer or a tag. The controls are the last
// operands. Controls that are known at trace time are also passed as an option, because reading an
// operand on a GPU means waiting for the stream.
std::int64_t control_at(const Frame& frame, std::size_t operand) {
  const auto known = frame.device.is_gpu() ? frame.option<Integers>("controls") : Integers{};
  const std::size_t from_end = frame.num_args() - operand;
  return from_end <= known.size() ? known[known.size() - from_end]
                                  : frame.integer(frame.arg(operand));
}

// Reads and validates a peer and a tag from two consecutive operands.
Envelope envelope_at(const Frame& frame, std::size_t operand, Transfer::Mode mode) {
  const bool receives = mode == Transfer::kReceive;
  const std::int64_t peer = control_at(frame, operand), tag = control_at(frame, operand + 1);
  const int size = frame.comm.group.size;
  if (peer != constants.proc_null && (peer < 0 || peer >= size)) {
    throw RecoverableError(receives ? "source=" : "dest=", peer,
                           " is not a rank of this communicator; pass a "
                           "number from 0 to ",
                           size - 1, ", or MPI.PROC_NULL for no peer");
  }
  if (tag < 0 || tag >= mpi::user_tags()) {
    throw RecoverableError("tag=", tag, " is out of range; pass a number from 0 to ",
                           mpi::user_tags() - 1);
  }
  return {receives && frame.option("any_source") ? constants.any_source : static_cast<int>(peer),
          receives && frame.option("any_tag") ? constants.any_tag : static_cast<int>(tag),
          static_cast<int>(frame.option("phase"))};
}

// Counts the call's messages for the detection of ranks that are out of step. Call this only after
// the arguments have been validated, when the call is certain to be made.
void count_messages(const Frame& frame, int dest, int source) {
  if (dest != constants.proc_null) frame.comm.desync.before_sending_to(dest);
  if (source != constants.proc_null) frame.comm.desync.count_receive();
}

// Returns the first `count` operands, and adds their size to the call's usage.
std::span<const Span> operand_spans(const Frame& frame, std::size_t count) {
  require(count <= frame.num_args(), "more operands");
  std::vector<Span>& spans = frame.comm.scratch.operands;
  spans.resize(count);
  for (std::size_t i = 0; i < count; ++i) {
    spans[i] = frame.arg(i).span();
    frame.usage.bytes += spans[i].bytes;
  }
  return spans;
}

// Returns the results except the last two, which are the status: the source and the tag. Adds their
// size to the call's usage.
std::span<const Span> result_spans(const Frame& frame) {
  require(frame.num_results() >= 2, "results for the status");
  std::vector<Span>& spans = frame.comm.scratch.results;
  spans.resize(frame.num_results() - 2);
  for (std::size_t i = 0; i < spans.size(); ++i) {
    spans[i] = frame.result(i).span();
    frame.usage.bytes += spans[i].bytes;
  }
  return spans;
}

void set_status(const Frame& frame, std::span<const std::int64_t> sources,
                std::span<const std::int64_t> tags) {
  frame.set_integers(frame.result(frame.num_results() - 2), sources);
  frame.set_integers(frame.result(frame.num_results() - 1), tags);
}

Copy fetch_function(const Frame& frame) {
  return [&](void* to, const void* from, std::size_t bytes) { frame.fetch(to, from, bytes); };
}

Copy store_function(const Frame& frame) {
  return [&](void* to, const void* from, std::size_t bytes) { frame.store(to, from, bytes); };
}

// Polls a Transfer or a Request until it finishes.
template <class Pending>
void wait_for(Pending& pending) {
  pending.announce();
  for (Wait wait(Wait::kForMessage); !pending.test();) wait.pause();
}

// Sends and receives directly on XLA's buffers, and returns the source and tag of the received
// message. A receive from MPI.PROC_NULL yields zeros.
Envelope send_and_receive(const Frame& frame, std::span<const Span> sent, Envelope to,
                          std::span<const Span> received, Envelope from) {
  frame.device.wait();
  Transfer incoming(Transfer::kPolledReceive, frame.comm.message_comm, received, from,
                    frame.device.memory);
  Transfer outgoing(Transfer::kSend, frame.comm.message_comm, sent, to);
  wait_for(incoming);
  wait_for(outgoing);
  const Envelope status = incoming.checked();
  if (status.peer == constants.proc_null) {
    for (const Span& span : received) frame.zero(span);
  }
  return status;
}

// Like send_and_receive, but through copies in host memory. A message is never split into pieces,
// because the peer may receive it with mpi4py.
Envelope send_and_receive_staged(const Frame& frame, std::span<const Span> sent, Envelope to,
                                 std::span<const Span> received, Envelope from) {
  frame.usage.transport = gpu::staged_name(TransportKind::kMpi);
  std::vector<std::size_t> leaf_bytes;
  for (const Span& span : received) leaf_bytes.push_back(span.bytes);
  const auto incoming = requests::receive(frame.comm, frame.call, std::move(leaf_bytes), from);
  const auto outgoing = requests::send(frame.comm, frame.call, sent, to, fetch_function(frame));
  wait_for(*incoming);
  wait_for(*outgoing);
  return incoming->deliver(received, store_function(frame));
}

// Stores the request, and writes its handle to the first result. A handle is the request's id in
// two 31-bit halves, because JAX may have 64-bit types disabled.
void return_handle(const Frame& frame, std::unique_ptr<Request> request) {
  const std::int64_t id = requests::add(std::move(request));
  const std::int64_t halves[] = {id & INT32_MAX, id >> 31};
  frame.set_integers(frame.result(0), halves);
}

// Returns the request id of each handle in the first operand. Under vmap there is one handle per
// lane, and the lanes either share one request or have one each.
std::vector<std::int64_t> request_ids(const Frame& frame) {
  const std::vector<std::int64_t> halves = frame.integers(frame.arg(0));
  std::vector<std::int64_t> ids;
  for (std::size_t i = 0; i + 1 < halves.size(); i += 2)
    ids.push_back(halves[i] | halves[i + 1] << 31);
  return ids;
}

}  // namespace

// The operands are the leaves to send, empty placeholders for the results, dest, tag, source and
// recv_tag.
void sendrecv(const Frame& frame) {
  require(frame.num_args() >= 4, "peers and tags");
  Envelope to = envelope_at(frame, frame.num_args() - 4, Transfer::kSend);
  Envelope from = envelope_at(frame, frame.num_args() - 2, Transfer::kReceive);
  const std::span<const Span> sent = operand_spans(frame, frame.option("num_sent"));
  const std::span<const Span> received = result_spans(frame);
  // A nonzero phase marks a derivative. A message of only integers has no derivative, so both ends
  // skip it.
  if (to.phase != 0 && sent.empty()) to.peer = constants.proc_null;
  if (from.phase != 0 && received.empty()) from.peer = constants.proc_null;
  count_messages(frame, to.peer, from.peer);

  if (to.peer == frame.comm.group.rank && from.peer != to.peer) {
    // This rank sends to itself and receives the message in a later call, so waiting for the send
    // would hang. Send a copy without waiting.
    requests::detach(requests::send(frame.comm, frame.call, sent, to, fetch_function(frame)));
    to.peer = constants.proc_null;
  }
  const bool direct = !frame.device.is_gpu() ||
                      (gpu::messages_go_direct() && sent.size() < 2 && received.size() < 2);
  const Envelope status =
      (direct ? send_and_receive : send_and_receive_staged)(frame, sent, to, received, from);
  requests::free_finished();
  set_status(frame, {{status.peer}}, {{status.tag}});
}

// The operands are the leaves, dest and tag.
void isend(const Frame& frame) {
  require(frame.num_args() >= 2, "a peer and a tag");
  const std::size_t num_leaves = frame.num_args() - 2;
  const Envelope to = envelope_at(frame, num_leaves, Transfer::kSend);
  count_messages(frame, to.peer, constants.proc_null);
  return_handle(frame, requests::send(frame.comm, frame.call, operand_spans(frame, num_leaves), to,
                                      fetch_function(frame)));
}

// The operands are placeholders for the leaves, then source and tag. A placeholder has its leaf's
// shape with an extra axis of length zero, so it takes no memory.
void irecv(const Frame& frame) {
  require(frame.num_args() >= 2, "a peer and a tag");
  std::vector<std::size_t> leaf_bytes(frame.num_args() - 2);
  const Envelope from = envelope_at(frame, leaf_bytes.size(), Transfer::kReceive);
  for (std::size_t i = 0; i < leaf_bytes.size(); ++i)
    leaf_bytes[i] = frame.arg(i).bytes_without_empty_axis();
  count_messages(frame, constants.proc_null, from.peer);
  return_handle(frame, requests::receive(frame.comm, frame.call, std::move(leaf_bytes), from));
}

void iallreduce(const Frame& frame) {
  std::vector<Leaf> leaves;
  for (std::size_t i = 0; i < frame.num_args(); ++i) {
    const Array array = frame.arg(i);
    leaves.push_back({array.data, nullptr, array.bytes, frame.kernel(i, array, array.bytes)});
    frame.usage.bytes += array.bytes;
  }
  return_handle(frame, requests::allreduce(frame.comm, frame.call, leaves, fetch_function(frame)));
}

// The operands are the handle and placeholders for the results. If the lanes of a vmap have
// separate requests, each request fills an equal slice of every result.
void wait(const Frame& frame) {
  std::vector<std::int64_t> ids = request_ids(frame), sources, tags;
  const std::size_t lanes = ids.size();
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  const std::span<const Span> results = result_spans(frame);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    Request& request = requests::find(ids[i]);
    std::vector<Span> own;
    for (const Span& result : results) {
      own.push_back({result.data + result.bytes / ids.size() * i, result.bytes / ids.size()});
    }
    if (!std::ranges::equal(own, request.result_bytes, {}, &Span::bytes) ||
        lanes % ids.size() != 0) {
      throw RecoverableError("this request was reshaped since ", request.what,
                             "; pass the request to wait() unchanged");
    }
    wait_for(request);
    const Envelope status = requests::take(ids[i])->deliver(own, store_function(frame));
    sources.insert(sources.end(), lanes / ids.size(), status.peer);
    tags.insert(tags.end(), lanes / ids.size(), status.tag);
  }
  requests::free_finished();
  set_status(frame, sources, tags);
}

void test(const Frame& frame) {
  std::vector<std::int64_t> done = request_ids(frame);
  for (std::int64_t& entry : done) entry = requests::find(entry).test();
  frame.set_integers(frame.result(0), done);
}

}  // namespace mpijax::operations
