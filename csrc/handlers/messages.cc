// Point-to-point calls and requests.
#include <algorithm>

#include "handlers/operations.h"
#include "journal/wait.h"
#include "runtime/requests.h"

namespace mpijax::operations {
namespace {

using mpi::constants;
using mpi::Envelope;
using mpi::Transfer;

// The controls are the last operands. Those known while tracing come as an option too, since
// reading an operand on a GPU means waiting for its stream.
std::int64_t control_at(const Frame& frame, std::size_t operand) {
  const auto known = frame.device.is_gpu() ? frame.option<Integers>("controls") : Integers{};
  const std::size_t from_end = frame.num_args() - operand;
  return from_end <= known.size() ? known[known.size() - from_end]
                                  : frame.integer(frame.arg(operand));
}

// Reads a peer and a tag from two operands.
Envelope envelope_at(const Frame& frame, std::size_t operand, Transfer::Mode mode) {
  const bool receives = mode == Transfer::kReceive;
  const std::int64_t peer = control_at(frame, operand), tag = control_at(frame, operand + 1);
  const int size = frame.comm.group.size;
  if (peer != constants.proc_null && (peer < 0 || peer >= size)) {
    throw RecoverableError(receives ? "source=" : "dest=", peer,
                           " is not a rank of this communicator; pass a "
                           "number from 0 to ",
                           size - 1, ", or MPI.PROC_NULL for nobody");
  }
  if (tag < 0 || tag >= mpi::user_tags()) {
    throw RecoverableError("tag=", tag, " is out of range; pass a number from 0 to ",
                           mpi::user_tags() - 1);
  }
  return {receives && frame.option("any_source") ? constants.any_source : static_cast<int>(peer),
          receives && frame.option("any_tag") ? constants.any_tag : static_cast<int>(tag),
          static_cast<int>(frame.option("phase"))};
}

// For a call that is now sure to be made.
void account_for(const Frame& frame, int dest, int source) {
  if (dest != constants.proc_null) frame.comm.desync.before_sending_to(dest);
  if (source != constants.proc_null) frame.comm.desync.count_receive();
}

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

// The results end with the source and the tag.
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

Copy fetching(const Frame& frame) {
  return [&](void* to, const void* from, std::size_t bytes) { frame.fetch(to, from, bytes); };
}

Copy storing(const Frame& frame) {
  return [&](void* to, const void* from, std::size_t bytes) { frame.store(to, from, bytes); };
}

template <class Pending>
void complete(Pending& pending) {
  pending.announce();
  for (Wait wait(Wait::kForMessage); !pending.test();) wait.pause();
}

Envelope send_and_receive(const Frame& frame, std::span<const Span> sent, Envelope to,
                          std::span<const Span> received, Envelope from) {
  frame.device.wait();
  Transfer incoming(Transfer::kPolledReceive, frame.comm.message_comm, received, from,
                    frame.device.memory);
  Transfer outgoing(Transfer::kSend, frame.comm.message_comm, sent, to);
  complete(incoming);
  complete(outgoing);
  const Envelope status = incoming.checked();
  if (status.peer == constants.proc_null) {
    for (const Span& span : received) frame.zero(span);
  }
  return status;
}

// Through host memory. A message is not cut into pieces, since its partner may be mpi4py.
Envelope send_and_receive_copies(const Frame& frame, std::span<const Span> sent, Envelope to,
                                 std::span<const Span> received, Envelope from) {
  frame.usage.transport = gpu::staged_name(TransportKind::kMpi);
  std::vector<std::size_t> leaf_bytes;
  for (const Span& span : received) leaf_bytes.push_back(span.bytes);
  const auto incoming = requests::receive(frame.comm, frame.call, std::move(leaf_bytes), from);
  const auto outgoing = requests::send(frame.comm, frame.call, sent, to, fetching(frame));
  complete(*incoming);
  complete(*outgoing);
  return incoming->deliver(received, storing(frame));
}

// A handle is an id in two 31-bit halves, since a program may have no 64-bit types.
void give_handle(const Frame& frame, std::unique_ptr<Request> request) {
  const std::int64_t id = requests::add(std::move(request));
  const std::int64_t halves[] = {id & INT32_MAX, id >> 31};
  frame.set_integers(frame.result(0), halves);
}

// Under vmap there is a handle for each lane. They name one request, or one each.
std::vector<std::int64_t> request_ids(const Frame& frame) {
  const std::vector<std::int64_t> halves = frame.integers(frame.arg(0));
  std::vector<std::int64_t> ids;
  for (std::size_t i = 0; i + 1 < halves.size(); i += 2)
    ids.push_back(halves[i] | halves[i + 1] << 31);
  return ids;
}

}  // namespace

// Operands: the leaves to send, empty stand-ins for the results, dest, tag, source, recv_tag.
void sendrecv(const Frame& frame) {
  require(frame.num_args() >= 4, "peers and tags");
  Envelope to = envelope_at(frame, frame.num_args() - 4, Transfer::kSend);
  Envelope from = envelope_at(frame, frame.num_args() - 2, Transfer::kReceive);
  const std::span<const Span> sent = operand_spans(frame, frame.option("num_sent"));
  const std::span<const Span> received = result_spans(frame);
  // A message of integers alone has no derivative, and neither end expects one.
  if (to.phase != 0 && sent.empty()) to.peer = constants.proc_null;
  if (from.phase != 0 && received.empty()) from.peer = constants.proc_null;
  account_for(frame, to.peer, from.peer);

  if (to.peer == frame.comm.group.rank && from.peer != to.peer) {
    // The receive comes later in this rank's own program, so waiting for it would never end.
    requests::detach(requests::send(frame.comm, frame.call, sent, to, fetching(frame)));
    to.peer = constants.proc_null;
  }
  const bool direct = !frame.device.is_gpu() ||
                      (gpu::messages_go_direct() && sent.size() < 2 && received.size() < 2);
  const Envelope status =
      (direct ? send_and_receive : send_and_receive_copies)(frame, sent, to, received, from);
  requests::sweep();
  set_status(frame, {{status.peer}}, {{status.tag}});
}

// Operands: the leaves, dest, tag.
void isend(const Frame& frame) {
  require(frame.num_args() >= 2, "a peer and a tag");
  const std::size_t num_leaves = frame.num_args() - 2;
  const Envelope to = envelope_at(frame, num_leaves, Transfer::kSend);
  account_for(frame, to.peer, constants.proc_null);
  give_handle(frame, requests::send(frame.comm, frame.call, operand_spans(frame, num_leaves), to,
                                    fetching(frame)));
}

// Operands: stand-ins for the leaves, with one more axis, of length zero, source, tag.
void irecv(const Frame& frame) {
  require(frame.num_args() >= 2, "a peer and a tag");
  std::vector<std::size_t> leaf_bytes(frame.num_args() - 2);
  const Envelope from = envelope_at(frame, leaf_bytes.size(), Transfer::kReceive);
  for (std::size_t i = 0; i < leaf_bytes.size(); ++i)
    leaf_bytes[i] = frame.arg(i).bytes_without_empty_axis();
  account_for(frame, constants.proc_null, from.peer);
  give_handle(frame, requests::receive(frame.comm, frame.call, std::move(leaf_bytes), from));
}

void iallreduce(const Frame& frame) {
  std::vector<Leaf> leaves;
  for (std::size_t i = 0; i < frame.num_args(); ++i) {
    const Array array = frame.arg(i);
    leaves.push_back({array.data, nullptr, array.bytes, frame.kernel(i, array, array.bytes)});
    frame.usage.bytes += array.bytes;
  }
  give_handle(frame, requests::allreduce(frame.comm, frame.call, leaves, fetching(frame)));
}

// Operands: the handle, and stand-ins for the results.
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
                             "; wait for it as it was returned");
    }
    complete(request);
    const Envelope status = requests::take(ids[i])->deliver(own, storing(frame));
    sources.insert(sources.end(), lanes / ids.size(), status.peer);
    tags.insert(tags.end(), lanes / ids.size(), status.tag);
  }
  requests::sweep();
  set_status(frame, sources, tags);
}

void test(const Frame& frame) {
  std::vector<std::int64_t> done = request_ids(frame);
  for (std::int64_t& entry : done) entry = requests::find(entry).test();
  frame.set_integers(frame.result(0), done);
}

}  // namespace mpijax::operations
