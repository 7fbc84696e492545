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

namespace mpijax::remote_status {
namespace {

using namespace std::chrono_literals;
using mpi::constants;

enum Tag { kQuestion, kAnswer };

struct StatusMessage {
  status_table::Question question;
  std::uint64_t serial;  // of the asker's call
  status_table::Report report = {};
};

struct Peer {
  std::optional<StatusMessage> unsent, answer;
  bool owes_answer = false;
};

struct Sending {
  StatusMessage message;
  mpi::Handle request = {};
};

class StatusThread {
 public:
  explicit StatusThread(mpi::Handle world) : world_(world) {}

  // The watchdog takes this lock, so it is never held across a call to MPI.
  std::mutex peers_mutex;
  std::map<int, Peer> peers;
  bool may_ask = true;

  std::mutex round_mutex;
  bool is_closed = false;

  void run() {
    for (;; std::this_thread::sleep_for(20ms)) {
      const std::lock_guard lock(round_mutex);
      if (is_closed) return;
      round();
    }
  }

  void finish_sending() {
    while (!sending_.empty()) sweep();
  }

 private:
  void round() {
    for (const auto& [rank, message] : take_unsent()) send(message, rank, kQuestion);
    receive_all(kQuestion, [&](int rank, StatusMessage message) {
      message.report = status_table::own_report(message.question);
      send(message, rank, kAnswer);
    });
    receive_all(kAnswer, [&](int rank, const StatusMessage& message) {
      const std::lock_guard lock(peers_mutex);
      peers[rank].answer = message;
      peers[rank].owes_answer = false;
    });
    sweep();
  }

  std::map<int, StatusMessage> take_unsent() {
    const std::lock_guard lock(peers_mutex);
    std::map<int, StatusMessage> messages;
    for (auto& [rank, peer] : peers) {
      if (!peer.unsent || peer.owes_answer || !may_ask) continue;
      messages.emplace(rank, *peer.unsent);
      peer.unsent.reset();
      peer.owes_answer = true;
    }
    return messages;
  }

  void send(const StatusMessage& message, int rank, Tag tag) {
    Sending& s = sending_.emplace_back(Sending{message});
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

  static bool is_done(mpi::Handle& request) {
    int done = 0;
    mpi::Status status;
    return mpi::Test.unchecked(&request, &done, &status) != 0 || done;
  }

  void sweep() {
    sending_.remove_if([](Sending& s) { return is_done(s.request); });
  }

  mpi::Handle world_;
  std::list<Sending> sending_;
};

std::atomic<StatusThread*> status_thread{
    nullptr};  // never destroyed: the watchdog runs until the end

}  // namespace

void open(mpi::Handle world) {
  std::thread([own = status_thread = new StatusThread(world)] {
    try {
      own->run();
    } catch (const Error&) {  // MPI has lost a rank, which the program's own calls will report
      status_thread = nullptr;
    }
  }).detach();
}

bool is_open() { return status_thread != nullptr; }

void ask(int world_rank, status_table::Question question) {
  StatusThread* const own = status_thread;
  if (!own || world_rank < 0 || status_table::local_rank_of(world_rank)) return;
  const std::lock_guard lock(own->peers_mutex);
  own->peers[world_rank].unsent = StatusMessage{question, journal::state.serial};
}

std::optional<status_table::Report> answer_of(int world_rank, status_table::Question question) {
  StatusThread* const own = status_thread;
  if (!own) return {};
  const std::lock_guard lock(own->peers_mutex);
  const auto peer = own->peers.find(world_rank);
  if (peer == own->peers.end()) return {};
  const std::optional<StatusMessage>& answer = peer->second.answer;
  if (!answer || answer->question != question || answer->serial != journal::state.serial) return {};
  return answer->report;
}

bool stop_asking() {
  StatusThread* const own = status_thread;
  if (!own) return true;
  const std::lock_guard lock(own->peers_mutex);
  own->may_ask = false;
  return std::ranges::none_of(own->peers, [](const auto& p) { return p.second.owes_answer; });
}

void close() {
  StatusThread* const own = status_thread.exchange(nullptr);
  if (!own) return;
  const std::lock_guard lock(own->round_mutex);
  own->is_closed = true;
  own->finish_sending();
}

}  // namespace mpijax::remote_status
