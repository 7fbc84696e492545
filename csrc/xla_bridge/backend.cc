// Implements the Backend by translating XLA's collectives into calls on one Communicator per
// clique.
#include "xla_bridge/backend.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "runtime/registry.h"
#include "runtime/run_call.h"
#include "transport/exchange.h"

namespace mpijax::xla_bridge {

struct Clique {
  std::vector<int> members;  // World ranks.
  int rank;
  std::uint64_t hash;
  std::shared_ptr<Communicator> comm = {};  // Set by the first collective that moves data.
  bool is_connected = false;                // Whether `comm` has its MPI communicator.
  std::atomic<bool> is_warm_up = false;     // Whether to skip the next collective.
};

namespace {

constexpr std::string_view kSite = "a sharded program";

struct ElementInfo {
  const char* name;
  std::size_t bytes;
};
// Indexed by Element. XLA passes booleans as uint8.
constexpr ElementInfo kElements[] = {
    {"bool", 1},     {"int8", 1},    {"int16", 2},   {"int32", 4},     {"int64", 8},
    {"uint8", 1},    {"uint16", 2},  {"uint32", 4},  {"uint64", 8},    {"float16", 2},
    {"bfloat16", 2}, {"float32", 4}, {"float64", 8}, {"complex64", 8}, {"complex128", 16}};

const ElementInfo& info(Element element) { return kElements[static_cast<int>(element)]; }

std::size_t checked_count(int count) {
  if (count >= 0) return count;
  throw RecoverableError(
      "the array is too large: XLA truncated a count of 2**31 or more to an int. Split the array "
      "into smaller arrays.");
}

Clique& require_clique(Clique* clique) {
  if (clique) return *clique;
  throw RecoverableError(
      "XLA uses a group of processes that mpijax did not find in the program. This JAX may be too "
      "new for mpijax; run without mpijax-run or MPIJAX_SHARDING, and please report this.");
}

class BackendImpl : public Backend {
 public:
  explicit BackendImpl(std::shared_ptr<Communicator> world)
      : world_(std::move(world)), exchange_(world_->group, world_->membership.nodes) {
    set_communicator_name(world_->id, "XLA's group of all processes");
  }

  std::atomic<bool> started = false;
  void start() override { started = true; }

  void announce(const std::vector<int>& members) {
    if (members.empty()) return announced_.store(nullptr);
    const int place = static_cast<int>(std::ranges::find(members, rank(nullptr)) - members.begin());
    const std::uint64_t hash = std::hash<std::string>{}(name_ranks(members)) >> 1;
    announced_ = &cliques_.try_emplace(members, members, place, hash).first->second;
  }

  Clique* split(int place) override {
    Clique* const clique = announced_.exchange(nullptr);
    if (!clique || clique->rank != place) return nullptr;
    clique->is_warm_up = true;
    return clique;
  }

  int rank(const Clique* clique) const override {
    return clique ? clique->rank : world_->group.rank;
  }
  int size(const Clique* clique) const override {
    return clique ? static_cast<int>(clique->members.size()) : world_->group.size;
  }

  void collect(Clique* clique, Kind kind, const void* in, void* out, int count, Element element,
               Operator op) override {
    const std::size_t bytes = checked_count(count) * info(element).bytes;
    // One thread may compile, and so run a warm-up program, while another thread communicates.
    std::atomic<bool>& is_warm_up = require_clique(clique).is_warm_up;
    if (is_warm_up.load()) return is_warm_up.store(false);
    const Exclusive exclusive(*this);
    const bool gathers = kind == Kind::kAllgather;
    const Call call = gathers ? describe("all-gather", element, count)
                              : describe(kind == Kind::kAllreduce ? "all-reduce" : "reduce-scatter",
                                         element, count, op);
    const Leaf leaf{static_cast<const std::byte*>(in), static_cast<std::byte*>(out), bytes,
                    gathers ? nullptr : find_kernel(op, element)};
    Collective c{.kind = kind, .call = &call, .leaves = {&leaf, 1}};
    if (kind != Kind::kAllreduce) {
      reset_rows(*clique, c);
      (gathers ? c.out_rows : c.in_rows) = sent_.size();
      for (std::size_t peer = 0; peer < sent_.size(); ++peer) {
        sent_[peer] = {gathers ? 0 : peer, 1};
        received_[peer] = gathers ? Rows{peer, 1} : Rows{0, peer == 0};
      }
    }
    run(*clique, c);
  }

  void shift(Clique* clique, const void* in, int dest, void* out, int source, int bytes) override {
    const Leaf leaf{static_cast<const std::byte*>(in), static_cast<std::byte*>(out),
                    checked_count(bytes)};
    const Exclusive exclusive(*this);
    const Call call = describe("all-to-all", Element::kUint8, bytes);
    Collective c{
        .kind = Kind::kShift, .call = &call, .leaves = {&leaf, 1}, .dest = dest, .source = source};
    reset_rows(require_clique(clique), c);
    sent_.at(dest).count = received_.at(source).count = 1;
    run(*clique, c);
  }

  // Processes that a permutation leaves out make no call, so the permutation cannot run as a
  // collective. Its messages go through an Exchange on the world instead.
  void post(Clique* clique, bool sends, const void* data, int bytes, int peer) override {
    const Span span{static_cast<std::byte*>(const_cast<void*>(data)), checked_count(bytes)};
    (sends ? sends_ : receives_)
        .push_back({require_clique(clique).members.at(peer), span, clique->hash});
  }

  void wait() override {
    if (sends_.empty() && receives_.empty()) return;
    const struct Clear {
      ~Clear() { sends_.clear(), receives_.clear(); }
    } clear;
    const Exclusive exclusive(*this);
    Usage usage{(sends_.empty() ? receives_ : sends_)[0].span.bytes};
    const Call call =
        describe("collective-permute", Element::kUint8, static_cast<int>(usage.bytes));
    run_named(*world_, call, usage,
              [&] { usage.transport = transport_name(exchange_.run(sends_, receives_)); });
  }

 private:
  // Keeps other threads out of the backend for the duration of one collective. Python puts all
  // sharded programs on one execution stream, but XLA runs a short program directly on the thread
  // that dispatches it. Two threads can therefore get here at once, in an order that differs
  // between the processes. `run_named` then fails the second collective, which tells the peers too.
  class Exclusive {
   public:
    explicit Exclusive(BackendImpl& backend) : lock_(backend.mutex_, std::try_to_lock) {
      const bool had_to_wait = !lock_;
      if (had_to_wait) lock_.lock();
      backend.is_concurrent_ = had_to_wait;
    }

   private:
    std::unique_lock<std::mutex> lock_;
  };

  // Returns the Call for an operation, and caches its text and signature. `name` must be a string
  // literal, because the cache compares its address.
  Call describe(const char* name, Element element, int count, std::optional<Operator> op = {}) {
    auto& [what, signature] = descriptions_[{name, element, count, op}];
    if (what.empty()) {
      what = text(name, '(', info(element).name, '[', count, ']', op ? ", op=" : "",
                  op ? kOperatorNames[static_cast<int>(*op)] : "", ')');
      signature = std::hash<std::string>{}(what);
    }
    return {what, kSite, signature};
  }

  // Points `c` at lists of sent and received rows that are empty for every peer.
  void reset_rows(const Clique& clique, Collective& c) {
    sent_.assign(clique.members.size(), {});
    received_.assign(clique.members.size(), {});
    c.sent = sent_;
    c.received = received_;
  }

  // Returns the clique's communicator, and registers it on first use without communicating.
  Communicator& communicator_of(Clique& clique) {
    if (clique.comm) return *clique.comm;
    if (clique.members == world_->membership.world_ranks) {
      clique.is_connected = true;
      return *(clique.comm = world_);
    }
    const auto hash = static_cast<std::int64_t>(clique.hash);
    Membership membership{clique.rank, clique.members, {}, hash, hash};
    for (const int member : clique.members)
      membership.nodes.push_back(world_->membership.nodes[member]);
    clique.comm = registry::find(registry::add({}, std::move(membership)));
    set_communicator_name(clique.comm->id,
                          text("XLA's group of world ", name_ranks(clique.members)));
    return *clique.comm;
  }

  void run(Clique& clique, Collective& c) {
    Communicator& comm = communicator_of(clique);
    Usage usage{std::max(c.in_rows, c.out_rows) * c.row_bytes()};
    run_named(comm, *c.call, usage, [&] {
      if (!clique.is_connected) comm.create_from(*world_);
      clique.is_connected = true;
      // Split large collectives into pieces. The two-level transport would otherwise keep a copy of
      // the whole array on each node.
      const Device host;
      if (c.kind != Kind::kShift && comm.route_kind() == TransportKind::kTwoLevel) {
        c.device = &host;
        c.in_pieces = true;
      }
      const Transport& transport = comm.run(c);
      if (settings.log) usage.transport = transport.name();
    });
  }

  // Calls run_call, and prefixes any error with the name of the operation.
  template <class Work>
  void run_named(Communicator& comm, const Call& call, const Usage& usage, Work work) const {
    try {
      run_call(comm, call, usage, [&] {
        if (is_concurrent_) {
          throw Error(
              "two threads are running sharded programs at the same time, so their order may "
              "differ between the processes. Dispatch them from one thread at a time.");
        }
        work();
      });
    } catch (const std::exception& error) {
      throw Error(call.what.substr(0, call.what.find('(')), " in ", kSite, ": ", error.what());
    }
  }

  std::shared_ptr<Communicator> world_;
  std::map<std::vector<int>, Clique> cliques_;  // Python announces one clique at a time.
  std::atomic<Clique*> announced_{nullptr};
  // XLA posts the messages of a permutation and waits for them on one thread.
  static inline thread_local std::vector<shm::Message> sends_, receives_;

  std::mutex mutex_;  // Guards the members below, and the communicators of the cliques.
  bool is_concurrent_ = false;
  Exchange exchange_;
  std::map<std::tuple<const char*, Element, int, std::optional<Operator>>,
           std::pair<std::string, std::uint64_t>>
      descriptions_;
  std::vector<Rows> sent_, received_;  // Lists for the call in progress.
};

// The backend is never destroyed, because jaxlib may call it while the process exits.
BackendImpl* backend = nullptr;

}  // namespace

Backend* open(std::int64_t parent) { return backend = new BackendImpl(registry::find(parent)); }
bool is_started() { return backend && backend->started; }
void announce(std::vector<int> members) { backend->announce(members); }

}  // namespace mpijax::xla_bridge
