#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/settings.h"
#include "gpu/nccl_api.h"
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

// Not for max and min of floats, whose NaN rule differs, nor for means and half precision, whose
// rounding does. A complex sum comes here as a real one of twice the count.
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
// Never destroyed, since the watchdog patrols until the end.
auto& mutex = *new std::mutex;
auto& communicators = *new std::set<Nccl*>;
auto& untold_failure = *new std::optional<std::string>;
std::atomic<bool> is_kept{false};
std::uint64_t calls_queued = 0;

// A call on the stream, which begins once the rank's own earlier kernels have run.
struct Queued {
  explicit Queued(const Device& device) : begun(device), ended(device) {
    call.entry.call.insert(0, "NCCL's ");
  }
  Mark begun, ended;
  RunningCall call{++calls_queued, journal::current(), journal::state.sequence_number};
};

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
    if (comm_ && !is_kept) (is_healthy_ ? ncclCommDestroy : ncclCommAbort).address(comm_);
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
      patrol();
      if (!comm_) throw Error(failure_);
      queued_.emplace_back(*c.device).begun.set();
      is_enqueuing_ = true;
    }
    // NCCL may block here while it connects, so the watchdog must be free to end the job.
    std::optional<Error> failure;
    try {
      enqueue_all(c);
    } catch (const Error& error) {
      failure = error;
    }
    const std::lock_guard lock(mutex);
    is_enqueuing_ = false;
    is_healthy_ &= !failure;
    queued_.back().ended.set();
    if (failure) throw *failure;
  }

  // These two are called under the mutex. Gives the oldest call that has not ended, if any.
  const Queued* patrol() {
    if (is_enqueuing_ || !comm_) return nullptr;
    while (!queued_.empty() && queued_.front().ended.is_reached()) queued_.pop_front();
    if (queued_.empty()) return nullptr;
    int state = 0;
    const int code = ncclCommGetAsyncError.address(comm_, &state);
    if (code == 0 && state == 0) return &queued_.front();
    abort(text("on ", name_self(), ", ", queued_.front().call.entry.call,
               " failed with NCCL error ", code ? code : state,
               "; run with NCCL_DEBUG=WARN to see why"));
    return nullptr;
  }

  void abort(const std::string& reason) {
    failure_ =
        text("a call on the GPU was aborted, so its results and all since are invalid: ", reason);
    say(failure_);  // at once, since the program may use those results before its next call
    untold_failure = failure_;
    ncclCommAbort.address(std::exchange(comm_, nullptr));
  }

 private:
  void enqueue_all(const Collective& c) {
    call_nccl(ncclGroupStart);
    try {
      for (const Leaf& leaf : c.leaves) {
        if (leaf.row_bytes != 0) enqueue(c, leaf, CudaDevice::of(*c.device).stream);
      }
    } catch (const Error&) {
      ncclGroupEnd.address();  // XLA uses NCCL from this thread too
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
  std::deque<Queued> queued_;
  std::string failure_;
  bool is_healthy_ = true, is_enqueuing_ = false;
};

}  // namespace

std::optional<RunningCall> poll_nccl() {
  const std::lock_guard lock(mutex);
  std::optional<RunningCall> oldest;
  for (Nccl* const nccl : communicators) {
    const Queued* const next = nccl->patrol();
    if (next && next->begun.is_reached() && (!oldest || next->call.serial < oldest->serial))
      oldest = next->call;
  }
  return oldest;
}

void abort_nccl(std::uint64_t serial, const std::string& reason) {
  const std::lock_guard lock(mutex);
  for (Nccl* const nccl : communicators) {
    const Queued* const next = nccl->patrol();
    if (next && next->call.serial == serial) nccl->abort(reason);
  }
}

std::optional<std::string> take_nccl_failure() {
  const std::lock_guard lock(mutex);
  return std::exchange(untold_failure, std::nullopt);
}

void keep_nccl() {
  poll_nccl();  // which forgets the finished calls, while CUDA is still there
  is_kept = true;
}

bool has_nccl() {
  static const bool found = [] {
    void* const library = open_first({"libnccl.so.2", settings.nccl_library});
#define MPIJAX_FIND(name, ...) name.find_in(library) &&
    return MPIJAX_NCCL_FUNCTIONS(MPIJAX_FIND) true;
#undef MPIJAX_FIND
  }();
  return found;
}

DeviceTransportPtr make_nccl(Group group) {
  UniqueId id{};
  if (!mpi::all_agree(group.comm, group.rank != 0 || ncclGetUniqueId.address(&id) == 0))
    return nullptr;
  mpi::Bcast(&id, sizeof id, mpi::constants.byte, 0, group.comm);
  ncclComm* comm = nullptr;
  const bool joined = ncclCommInitRank.address(&comm, group.size, id, group.rank) == 0;
  if (mpi::all_agree(group.comm, joined)) return std::make_unique<Nccl>(comm);
  if (joined) ncclCommAbort.address(comm);
  return nullptr;
}

}  // namespace mpijax::gpu
