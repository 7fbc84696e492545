// A test double of libnccl.so.2 that passes messages through files. Like the real NCCL, it only
// queues work on the (fake) stream, and does not make MPI progress. After an error it finishes
// nothing until it is aborted.
//
// Destroying or aborting a communicator blocks, as it can in the real NCCL: until the stream is
// idle, because freeing device memory synchronises the device, and until the other ranks have
// closed the communicator too. An abort first cancels the communicator's own work. From
// version 2.22, an abort inside a group blocks only in ncclGroupEnd.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "device.h"

namespace {

using fake::knob;

struct UniqueId {
  char folder[128];
};

// A communicator is never freed, because queued work may still refer to it after it is destroyed.
struct Comm {
  std::string folder;
  int rank, size;
  std::vector<long> sent, received;
  std::atomic<bool> is_aborted = false;

  std::string file(int from, int to, long number) const {
    return folder + "/" + std::to_string(from) + "-" + std::to_string(to) + "-" +
           std::to_string(number);
  }

  // Writes the message under a temporary name first, so that the peer never reads a part of it.
  void send(int peer, const char* data, std::size_t bytes) {
    const std::string name = file(rank, peer, sent[peer]++);
    std::ofstream(name + ".part").write(data, bytes);
    std::rename((name + ".part").c_str(), name.c_str());
  }

  // Reads the peer's next message, or returns false if the message has not arrived.
  bool receive(int peer, char* data, std::size_t bytes) {
    std::ifstream message(file(peer, rank, received[peer]));
    if (!message) return false;
    if (!message.read(data, bytes) || message.peek() != EOF) fake::fail("NCCL's sizes differ");
    return unlink(file(peer, rank, received[peer]++).c_str()) == 0;
  }

  std::string closed_by(int peer) const { return folder + "/closed-" + std::to_string(peer); }
  void announce_close() const { std::ofstream{closed_by(rank)}; }

  void wait_until_closed() const {
    while (!fake::stream_is_idle()) usleep(1000);
    for (int peer = 0; peer < size; ++peer) {
      while (!std::filesystem::exists(closed_by(peer))) usleep(1000);
    }
  }
};

// The size of an element, indexed by ncclDataType_t.
constexpr int kWidths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8};
// Work that ncclGroupEnd queues behind all sends of the group, so that receives cannot deadlock.
thread_local std::vector<std::function<bool()>> after_sends;
thread_local std::vector<Comm*> aborted_in_group;
thread_local bool in_group = false;

int version() { return knob("nccl version") ? static_cast<int>(knob("nccl version")) : 22707; }

void finish_aborts() {
  const std::vector<Comm*> comms = std::exchange(aborted_in_group, {});
  for (Comm* const comm : comms) comm->announce_close();
  for (Comm* const comm : comms) comm->wait_until_closed(), ++knob("nccl aborts");
}

char* bytes_of(const void* pointer) {
  if (!fake::on_device(pointer)) fake::fail("NCCL got a host pointer");
  return static_cast<char*>(fake::shadow(pointer));
}

// Wraps work so that it hangs while the knob "nccl error" is set, and is skipped after an abort.
std::function<bool()> unless_failed(Comm* comm, std::function<bool()> work) {
  if (!in_group) fake::fail("an NCCL call outside a group");
  return [=] { return comm->is_aborted || (!knob("nccl error") && work()); };
}

int send(Comm* comm, int peer, const char* data, std::size_t bytes) {
  fake::enqueue(unless_failed(comm, [=] { return comm->send(peer, data, bytes), true; }));
  return 0;
}

int receive(Comm* comm, int peer, char* data, std::size_t bytes) {
  after_sends.push_back(unless_failed(comm, [=] { return comm->receive(peer, data, bytes); }));
  return 0;
}

int gather(Comm* comm, const char* own, char* all, std::size_t bytes) {
  for (int peer = 0; peer < comm->size; ++peer) {
    send(comm, peer, own, bytes);
    receive(comm, peer, all + peer * bytes, bytes);
  }
  return 0;
}

// Combines `next` into `total`. As in NCCL, max and min do not propagate NaN reliably.
template <class T>
void fold(char* total, const char* next, std::size_t count, int op) {
  using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  for (std::size_t i = 0; i < count; ++i) {
    T& a = reinterpret_cast<T*>(total)[i];
    const T b = reinterpret_cast<const T*>(next)[i];
    a = op == 0   ? T(Wide(a) + Wide(b))
        : op == 1 ? T(Wide(a) * Wide(b))
        : op == 2 ? std::max(a, b)
                  : std::min(a, b);
  }
}

// Reduces `count` elements over the ranks, and writes `kept` of them, starting at `first`, to
// `out`.
int reduce(const void* in, void* out, std::size_t count, std::size_t first, std::size_t kept,
           int type, int op, Comm* comm) {
  static constexpr decltype(&fold<float>) kFolds[] = {fold<std::int8_t>,
                                                      fold<std::uint8_t>,
                                                      fold<std::int32_t>,
                                                      fold<std::uint32_t>,
                                                      fold<std::int64_t>,
                                                      fold<std::uint64_t>,
                                                      nullptr,
                                                      fold<float>,
                                                      fold<double>};
  const std::size_t width = kWidths[type], bytes = count * width;
  const std::shared_ptr<char[]> all(new char[bytes * comm->size]);
  gather(comm, bytes_of(in), all.get(), bytes);
  after_sends.push_back(unless_failed(comm, [=, to = bytes_of(out)] {
    for (int rank = 1; rank < comm->size; ++rank)
      kFolds[type](&all[0], &all[rank * bytes], count, op);
    return std::memcpy(to, &all[first * width], kept * width), true;
  }));
  return 0;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* code) { return *code = version(), 0; }

int ncclGetUniqueId(UniqueId* id) {
  std::snprintf(id->folder, sizeof id->folder, "%s/XXXXXX", std::getenv("FAKE_NCCL_FOLDER"));
  return mkdtemp(id->folder) ? 0 : 2;
}

int ncclCommInitRank(Comm** made, int size, UniqueId id, int rank) {
  if (knob("nccl cannot start")) return 2;
  *made = new Comm{id.folder, rank, size, std::vector<long>(size), std::vector<long>(size)};
  return ++knob("nccl comms"), 0;
}

int ncclCommDestroy(Comm* comm) {
  comm->announce_close();
  comm->wait_until_closed();
  return ++knob("nccl destroys"), 0;
}

int ncclCommAbort(Comm* comm) {
  if (comm->is_aborted.exchange(true)) fake::fail("an NCCL communicator was aborted twice");
  aborted_in_group.push_back(comm);
  if (!in_group || version() < 22200) finish_aborts();
  return 0;
}

int ncclCommGetAsyncError(Comm*, int* state) {
  return *state = static_cast<int>(knob("nccl error")), 0;
}
int ncclGroupStart() { return in_group = true, 0; }

int ncclGroupEnd() {
  knob("nccl groups") += !after_sends.empty();
  finish_aborts();
  for (auto& work : after_sends) fake::enqueue(std::move(work));
  after_sends.clear();
  return in_group = false, 0;
}

int ncclAllReduce(const void* in, void* out, std::size_t count, int type, int op, Comm* comm,
                  void*) {
  return reduce(in, out, count, 0, count, type, op, comm);
}

int ncclReduce(const void* in, void* out, std::size_t count, int type, int op, int root, Comm* comm,
               void*) {
  return reduce(in, out, count, 0, comm->rank == root ? count : 0, type, op, comm);
}

int ncclReduceScatter(const void* in, void* out, std::size_t count, int type, int op, Comm* comm,
                      void*) {
  return reduce(in, out, count * comm->size, count * comm->rank, count, type, op, comm);
}

int ncclBroadcast(const void* in, void* out, std::size_t count, int type, int root, Comm* comm,
                  void*) {
  if (in != out) fake::fail("a broadcast that is not in place");
  for (int peer = 0; comm->rank == root && peer < comm->size; ++peer)
    send(comm, peer, bytes_of(in), count * kWidths[type]);
  return receive(comm, root, bytes_of(out), count * kWidths[type]);
}

int ncclAllGather(const void* in, void* out, std::size_t count, int type, Comm* comm, void*) {
  return gather(comm, bytes_of(in), bytes_of(out), count * kWidths[type]);
}

int ncclSend(const void* in, std::size_t count, int type, int peer, Comm* comm, void*) {
  return send(comm, peer, bytes_of(in), count * kWidths[type]);
}

int ncclRecv(void* out, std::size_t count, int type, int peer, Comm* comm, void*) {
  return receive(comm, peer, bytes_of(out), count * kWidths[type]);
}
}
