// The background thread that exchanges status queries and replies with ranks on other nodes.
#include "health/remote_status.h"

#include <algorithm>
#include <chrono>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "journal/journal.h"
#include "mpi/api.h"
#include "mpi/background.h"

namespace mpijax::remote_status {
namespace {

using namespace std::chrono_literals;
using mpi::constants;

enum Tag { kQuery, kReply };

// A query, or the reply to a query. A reply is the query's message with `report` filled in.
struct StatusMessage {
  status_table::Query query;
  std::uint64_t serial;  // The journal serial number of the call that sent the query.
  status_table::Report report = {};
};

// The next query for one remote rank, and its latest reply. At most one query to each rank is in
// flight.
struct Peer {
  std::optional<StatusMessage> unsent, reply;
  bool awaits_reply = false;
};

// Keeps a message alive until MPI has sent it.
struct PendingSend {
  StatusMessage message;
  mpi::Handle request = {};
};

// The queries and replies that this rank exchanges with the remote ranks.
class StatusChannel {
 public:
  explicit StatusChannel(mpi::Handle world) : world_(world) {}

  // Guards `peers` and `may_ask`. The watchdog takes this lock and must never block, so the lock is
  // never held during a call to MPI.
  std::mutex peers_mutex;
  std::map<int, Peer> peers;
  bool may_ask = true;

  void poll() {
    const std::lock_guard poll_lock(poll_mutex_);
    for (const auto& [rank, message] : take_unsent()) send(message, rank, kQuery);
    receive_all(kQuery, [&](int rank, StatusMessage message) {
      message.report = status_table::own_report(message.query);
      send(message, rank, kReply);
    });
    receive_all(kReply, [&](int rank, const StatusMessage& message) {
      const std::lock_guard lock(peers_mutex);
      peers[rank].reply = message;
      peers[rank].awaits_reply = false;
    });
    remove_finished_sends();
  }

  void finish_sending() {
    const std::lock_guard lock(poll_mutex_);
    while (!pending_sends_.empty()) remove_finished_sends();
  }

 private:
  std::map<int, StatusMessage> take_unsent() {
    const std::lock_guard lock(peers_mutex);
    std::map<int, StatusMessage> messages;
    for (auto& [rank, peer] : peers) {
      if (!peer.unsent || peer.awaits_reply || !may_ask) continue;
      messages.emplace(rank, *peer.unsent);
      peer.unsent.reset();
      peer.awaits_reply = true;
    }
    return messages;
  }

  void send(const StatusMessage& message, int rank, Tag tag) {
    PendingSend& s = pending_sends_.emplace_back(PendingSend{message});
    mpi::Isend(&s.message, sizeof s.message, constants.byte, rank, tag, world_, &s.request);
  }

  template <class Read>
  void receive_all(Tag tag, Read read) {
    for (mpi::Status status;;) {
      int found = 0;
      mpi::Iprobe(constants.any_source, tag, world_, &found, &status);
      if (!found) return;
      StatusMessage message;
      mpi::Handle request;
      const int rank = status.source();
      mpi::Irecv(&message, sizeof message, constants.byte, rank, tag, world_, &request);
      while (!is_done(request)) std::this_thread::yield();
      read(rank, message);
    }
  }

  // Returns whether the request has finished or failed.
  static bool is_done(mpi::Handle& request) {
    int done = 0;
    mpi::Status status;
    return mpi::Test.unchecked(&request, &done, &status) != 0 || done;
  }

  void remove_finished_sends() {
    pending_sends_.remove_if([](PendingSend& s) { return is_done(s.request); });
  }

  std::mutex poll_mutex_;  // Guards the use of MPI, and `pending_sends_`.
  mpi::Handle world_;
  std::list<PendingSend> pending_sends_;
};

// The object is never destroyed, because the watchdog thread runs until the process ends.
std::atomic<StatusChannel*> channel{nullptr};

}  // namespace

void open(mpi::Handle world) {
  channel = new StatusChannel(world);
  std::thread([] {
    for (; is_open(); std::this_thread::sleep_for(20ms)) {
      const mpi::BackgroundAccess access;
      if (!access) return;
      poll();
    }
  }).detach();
}

void poll() {
  try {
    if (StatusChannel* const own = channel) own->poll();
  } catch (const Error&) {
    // MPI has lost a rank. The program's own calls will report that error.
    channel = nullptr;
  }
}

bool is_open() { return channel != nullptr; }

void ask(int world_rank, status_table::Query query) {
  StatusChannel* const own = channel;
  if (!own || world_rank < 0 || status_table::local_rank_of(world_rank)) return;
  const std::lock_guard lock(own->peers_mutex);
  own->peers[world_rank].unsent = StatusMessage{query, journal::state.serial};
}

std::optional<status_table::Report> reply_from(int world_rank, status_table::Query query) {
  StatusChannel* const own = channel;
  if (!own) return {};
  const std::lock_guard lock(own->peers_mutex);
  const auto peer = own->peers.find(world_rank);
  if (peer == own->peers.end()) return {};
  const std::optional<StatusMessage>& reply = peer->second.reply;
  if (!reply || reply->query != query || reply->serial != journal::state.serial) return {};
  return reply->report;
}

bool stop_asking() {
  StatusChannel* const own = channel;
  if (!own) return true;
  const std::lock_guard lock(own->peers_mutex);
  own->may_ask = false;
  return std::ranges::none_of(own->peers, [](const auto& p) { return p.second.awaits_reply; });
}

void close() {
  if (StatusChannel* const own = channel.exchange(nullptr)) own->finish_sending();
}

}  // namespace mpijax::remote_status
