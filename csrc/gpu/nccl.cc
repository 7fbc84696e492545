// The NCCL transport, and the functions with which the watchdog monitors and aborts its calls.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "base/error.h"
#include "gpu/nccl_abort.h"
#include "gpu/transports.h"
#include "journal/names.h"
#include "mpi/api.h"

namespace mpijax::gpu {
namespace {

using namespace nccl;

void check_code(int code, const char* what) {
  if (code != 0)
    throw Error(what, " failed with NCCL error ", code, "; run with NCCL_DEBUG=WARN to see why");
}

template <class... Args>
void call_nccl(const Symbol<Args...>& symbol, std::type_identity_t<Args>... args) {
  check_code(symbol.address(args...), symbol.name);
}

struct Reduction {
  Type type;
  Op op;
};

// Returns NCCL's type and operator for a kernel, or nothing if NCCL lacks them or would compute a
// different result. NCCL's float max and min treat NaN differently, and its means and
// half-precision reductions round differently. A complex sum arrives here as a real sum of twice
// the count.
std::optional<Reduction> reduction_for(const Kernel& kernel) {
  using enum Operator;
  const Operator op = kernel.op;
  if (kernel.element == Element::kBool) {
    if (op == kXor) return {};
    return Reduction{kUint8, op == kSum || op == kMax || op == kOr ? nccl::kMax : nccl::kMin};
  }
  constexpr std::pair<Element, Type> kTypes[] = {
      {Element::kInt8, kInt8},       {Element::kUint8, kUint8},    {Element::kInt32, kInt32},
      {Element::kUint32, kUint32},   {Element::kInt64, kInt64},    {Element::kUint64, kUint64},
      {Element::kFloat32, kFloat32}, {Element::kFloat64, kFloat64}};
  const auto* const known =
      std::ranges::find(kTypes, kernel.element, &std::pair<Element, Type>::first);
  if (known == std::end(kTypes)) return {};
  const Type type = known->second;
  if (op == kSum || op == kProd) return Reduction{type, op == kSum ? nccl::kSum : nccl::kProd};
  if ((op != kMax && op != kMin) || type >= kFloat32) return {};
  return Reduction{type, op == kMax ? nccl::kMax : nccl::kMin};
}

class Nccl;
// These objects are never destroyed, because the watchdog uses them until the process exits.
auto& mutex = *new std::mutex;
auto& communicators = *new std::set<Nccl*>;
auto& unreported_failure = *new std::optional<std::string>;
std::atomic<bool> skips_destroy{false};
std::uint64_t calls_queued = 0;

void abort_all(const std::string& reason);

// A call that is queued on the stream, between two events. The call begins only after the rank's
// earlier kernels have run.
struct QueuedCall {
  explicit QueuedCall(const Device& device) : begun(device), ended(device) {
    call.entry.call.insert(0, "NCCL's ");
  }
  Event begun, ended;
  RunningCall call{++calls_queued, journal::current(), journal::state.sequence_number};
  bool was_accepted = false;  // Whether Nccl::run has returned without an error.
};

// Owns one NCCL communicator. `run` only queues a collective on XLA's stream, whose order keeps the
// buffers valid until the collective has run.
//
// The watchdog's thread polls the queued calls and may abort the communicator, so the global mutex
// guards the state. No NCCL function that can block runs under the mutex. After an abort, every
// call throws.
class Nccl : public DeviceTransport {
 public:
  explicit Nccl(ncclComm* comm) : comm_(comm) {
    const std::lock_guard lock(mutex);
    communicators.insert(this);
  }

  ~Nccl() override {
    {
      const std::lock_guard lock(mutex);
      communicators.erase(this);
    }
    if (!comm_ || skips_destroy) return;
    if (is_healthy_) {
      ncclCommDestroy.address(comm_);
    } else {
      abort_in_background({comm_});
    }
  }

  TransportKind kind() const override { return TransportKind::kNccl; }
  void abort_on_close() override { is_healthy_ = false; }

  bool supports(const Collective& c) const override {
    return c.kind != Kind::kScan && std::ranges::all_of(c.leaves, [](const Leaf& l) {
             return !l.kernel || reduction_for(*l.kernel);
           });
  }

  void run(const Collective& c) override {
    {
      const std::lock_guard lock(mutex);
      poll();
      if (!comm_) throw Error(failure_);
      queued_.emplace_back(*c.device).begun.record();
      is_enqueuing_ = true;
    }
    // NCCL may block here while it connects. The mutex is released so that the watchdog can still
    // end the job.
    std::optional<Error> failure;
    try {
      enqueue_all(c);
    } catch (const Error& error) {
      failure = error;
    }
    const std::lock_guard lock(mutex);
    is_enqueuing_ = false;
    if (!failure_.empty()) {  // The other communicators were aborted while NCCL was using comm_.
      abort_in_background({std::exchange(comm_, nullptr)});
      throw Error(failure_);
    }
    is_healthy_ &= !failure;
    queued_.back().ended.record();
    if (failure) throw *failure;
    queued_.back().was_accepted = true;
  }

  // Forgets the finished calls, and returns the oldest unfinished call or null. Aborts all
  // communicators if NCCL reports an error. The caller must hold the mutex.
  const QueuedCall* poll() {
    if (is_enqueuing_ || !comm_) return nullptr;
    forget_finished_calls();
    if (queued_.empty()) return nullptr;
    int state = 0;
    const int code = ncclCommGetAsyncError.address(comm_, &state);
    if (code == 0 && state == 0) return &queued_.front();
    abort_all(text("on ", name_self(), ", ", queued_.front().call.entry.call,
                   " failed with NCCL error ", code ? code : state,
                   "; run with NCCL_DEBUG=WARN to see why"));
    return nullptr;
  }

  // Makes all later calls throw `failure`, and returns the NCCL communicator for the caller to
  // abort. Returns null if it has been aborted already, or if `run` is using it and will abort it.
  // The caller must hold the mutex.
  ncclComm* give_up(const std::string& failure) {
    if (!failure_.empty()) return nullptr;
    failure_ = failure;
    forget_finished_calls();
    const std::size_t lost_calls = std::ranges::count_if(queued_, &QueuedCall::was_accepted);
    unreported_abort_ = {comm_id_, lost_calls, failure};
    return is_enqueuing_ ? nullptr : std::exchange(comm_, nullptr);
  }

  // The caller must hold the mutex.
  std::optional<AbortedCommunicator> take_abort() {
    return std::exchange(unreported_abort_, std::nullopt);
  }

 private:
  void forget_finished_calls() {
    // The call that is being enqueued has no end event yet, so it would seem to have finished.
    const std::size_t kept = is_enqueuing_ ? 1 : 0;
    while (queued_.size() > kept && queued_.front().ended.is_complete()) queued_.pop_front();
  }

  // Queues all leaves as one NCCL group.
  void enqueue_all(const Collective& c) {
    call_nccl(ncclGroupStart);
    try {
      for (const Leaf& leaf : c.leaves) {
        if (leaf.row_bytes != 0) enqueue(c, leaf, CudaDevice::of(*c.device).stream);
      }
    } catch (const Error&) {
      ncclGroupEnd.address();  // Close the group, because XLA uses NCCL from this thread too.
      throw;
    }
    call_nccl(ncclGroupEnd);
  }

  void enqueue(const Collective& c, const Leaf& leaf, CUstream_st* stream) {
    const std::size_t bytes = leaf.row_bytes;
    if (leaf.kernel) {
      const auto [type, op] = *reduction_for(*leaf.kernel);
      const std::size_t count = bytes / leaf.kernel->width;
      if (c.kind == Kind::kReduce)
        return call_nccl(ncclReduce, leaf.in, leaf.out, count, type, op, c.root, comm_, stream);
      return call_nccl(c.kind == Kind::kAllreduce ? ncclAllReduce : ncclReduceScatter, leaf.in,
                       leaf.out, count, type, op, comm_, stream);
    }
    if (c.kind == Kind::kBcast)
      return call_nccl(ncclBroadcast, leaf.in, leaf.out, bytes, kUint8, c.root, comm_, stream);
    if (c.kind == Kind::kAllgather && !c.ragged)
      return call_nccl(ncclAllGather, leaf.in, leaf.out, bytes, kUint8, comm_, stream);
    // All other collectives are built from sends and receives.
    for (int peer = 0; peer < std::ssize(c.sent); ++peer) {
      const Rows out = c.sent[peer], in = c.received[peer];
      if (out.count)
        call_nccl(ncclSend, leaf.in + out.first * bytes, out.count * bytes, kUint8, peer, comm_,
                  stream);
      if (in.count)
        call_nccl(ncclRecv, leaf.out + in.first * bytes, in.count * bytes, kUint8, peer, comm_,
                  stream);
    }
  }

  ncclComm* comm_;
  const std::int64_t comm_id_ = journal::current().comm_id;
  std::deque<QueuedCall> queued_;
  std::string failure_;
  std::optional<AbortedCommunicator> unreported_abort_;
  bool is_healthy_ = true, is_enqueuing_ = false;
};

// Aborts all NCCL communicators of this rank, and records why. Aborting only the communicator that
// failed could block behind a kernel of another communicator, and later calls on other
// communicators would pass invalid results on to their peers. The caller must hold the mutex.
void abort_all(const std::string& reason) {
  const std::string failure = text(
      "a call on the GPU was aborted, so its results and all later results are invalid: ", reason);
  // Print the failure now, because the program may use the invalid results before its next call.
  say(failure);
  unreported_failure = failure;
  std::vector<ncclComm*> comms;
  for (Nccl* const nccl : communicators) {
    if (ncclComm* const comm = nccl->give_up(failure)) comms.push_back(comm);
  }
  abort_in_background(std::move(comms));
}

}  // namespace

std::optional<RunningCall> poll_nccl() {
  const std::lock_guard lock(mutex);
  std::optional<RunningCall> oldest;
  for (Nccl* const nccl : communicators) {
    const QueuedCall* const next = nccl->poll();
    if (next && next->begun.is_complete() && (!oldest || next->call.serial < oldest->serial))
      oldest = next->call;
  }
  return oldest;
}

void abort_nccl(std::uint64_t serial, const std::string& reason) {
  const std::lock_guard lock(mutex);
  for (Nccl* const nccl : communicators) {
    const QueuedCall* const next = nccl->poll();
    if (next && next->call.serial == serial) return abort_all(reason);
  }
}

std::optional<std::string> take_nccl_failure() {
  const std::lock_guard lock(mutex);
  return std::exchange(unreported_failure, std::nullopt);
}

std::vector<AbortedCommunicator> take_aborted_communicators() {
  const std::lock_guard lock(mutex);
  std::vector<AbortedCommunicator> all;
  for (Nccl* const nccl : communicators) {
    if (auto aborted = nccl->take_abort()) all.push_back(std::move(*aborted));
  }
  return all;
}

void keep_nccl() {
  // While CUDA is still loaded, destroy the events of finished calls, and let the aborts finish.
  poll_nccl();
  if (!skips_destroy.exchange(true))
    wait_for_aborts([] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
}

DeviceTransportPtr make_nccl(Group group) {
  UniqueId id{};
  if (!mpi::all_agree(group.comm, group.rank != 0 || ncclGetUniqueId.address(&id) == 0))
    return nullptr;
  mpi::Bcast(&id, sizeof id, mpi::constants.byte, 0, group.comm);
  ncclComm* comm = nullptr;
  const bool joined = ncclCommInitRank.address(&comm, group.size, id, group.rank) == 0;
  if (mpi::all_agree(group.comm, joined)) return std::make_unique<Nccl>(comm);
  if (joined) abort_in_background({comm});
  return nullptr;
}

}  // namespace mpijax::gpu
