// A libnccl.so.2 over MPI. Like the real one it only queues work, on the fake device's stream.
#define MPICH_SKIP_MPICXX
#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "device.h"

extern "C" long* fake_knob(const char* name);

namespace {

struct Comm {
  MPI_Comm mpi;
  int rank, size;
};

struct UniqueId {
  int root, tag;
  char unused[120];
};

constexpr int kWidths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8};
std::vector<MPI_Request> pending;
bool in_group = false;

char* bytes_of(const void* pointer) {
  if (!fake::on_device(pointer)) fake::fail("NCCL got a host pointer");
  return static_cast<char*>(fake::shadow(pointer));
}

int later(std::function<void()> work) {
  if (!in_group) fake::fail("an NCCL call outside a group");
  fake::enqueue(std::move(work));
  return 0;
}

// As in NCCL, max and min pay no heed to NaN.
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

// Reduces `count` elements over the ranks, and keeps `kept` of them from `first` on.
int reduce(const void* in, void* out, std::size_t count, std::size_t first, std::size_t kept,
           int type, int op, Comm* comm) {
  constexpr decltype(&fold<float>) kFolds[] = {fold<std::int8_t>,
                                               fold<std::uint8_t>,
                                               fold<std::int32_t>,
                                               fold<std::uint32_t>,
                                               fold<std::int64_t>,
                                               fold<std::uint64_t>,
                                               nullptr,
                                               fold<float>,
                                               fold<double>};
  return later([=, from = bytes_of(in), to = bytes_of(out)] {
    const int bytes = static_cast<int>(count) * kWidths[type];
    std::vector<char> all(bytes * comm->size);
    PMPI_Allgather(from, bytes, MPI_BYTE, all.data(), bytes, MPI_BYTE, comm->mpi);
    for (int rank = 1; rank < comm->size; ++rank)
      kFolds[type](all.data(), &all[rank * bytes], count, op);
    std::memcpy(to, &all[first * kWidths[type]], kept * kWidths[type]);
  });
}

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  static int next_tag = 1000;
  PMPI_Comm_rank(MPI_COMM_WORLD, &id->root);
  id->tag = next_tag++;
  return 0;
}

int ncclCommInitRank(Comm** made, int size, UniqueId id, int rank) {
  std::vector<int> members(size, id.root);
  MPI_Status status;
  if (rank == 0) {
    for (int i = 1, theirs; i < size; ++i) {
      PMPI_Recv(&theirs, 1, MPI_INT, MPI_ANY_SOURCE, id.tag, MPI_COMM_WORLD, &status);
      members[theirs] = status.MPI_SOURCE;
    }
    for (int i = 1; i < size; ++i)
      PMPI_Send(members.data(), size, MPI_INT, members[i], id.tag, MPI_COMM_WORLD);
  } else {
    PMPI_Sendrecv(&rank, 1, MPI_INT, id.root, id.tag, members.data(), size, MPI_INT, id.root,
                  id.tag, MPI_COMM_WORLD, &status);
  }
  MPI_Group world, group;
  PMPI_Comm_group(MPI_COMM_WORLD, &world);
  PMPI_Group_incl(world, size, members.data(), &group);
  *made = new Comm{MPI_COMM_NULL, rank, size};
  ++*fake_knob("nccl comms");
  return PMPI_Comm_create_group(MPI_COMM_WORLD, group, id.tag, &(*made)->mpi);
}

int ncclCommDestroy(Comm* comm) {
  --*fake_knob("nccl comms");
  PMPI_Comm_free(&comm->mpi);
  delete comm;
  return 0;
}

int ncclCommAbort(Comm* comm) { return ncclCommDestroy(comm); }
int ncclCommGetAsyncError(Comm*, int* state) {
  return *state = static_cast<int>(*fake_knob("nccl error")), 0;
}
int ncclGroupStart() { return in_group = true, ++*fake_knob("nccl groups"), 0; }

int ncclGroupEnd() {
  later([] {
    for (MPI_Request& request : pending) PMPI_Wait(&request, MPI_STATUS_IGNORE);
    pending.clear();
  });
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
  return later([=, data = bytes_of(out)] {
    PMPI_Bcast(data, count * kWidths[type], MPI_BYTE, root, comm->mpi);
  });
}

int ncclAllGather(const void* in, void* out, std::size_t count, int type, Comm* comm, void*) {
  return later([=, from = bytes_of(in), to = bytes_of(out), bytes = count * kWidths[type]] {
    PMPI_Allgather(from, bytes, MPI_BYTE, to, bytes, MPI_BYTE, comm->mpi);
  });
}

int ncclSend(const void* in, std::size_t count, int type, int peer, Comm* comm, void*) {
  return later([=, data = bytes_of(in)] {
    PMPI_Isend(data, count * kWidths[type], MPI_BYTE, peer, 0, comm->mpi, &pending.emplace_back());
  });
}

int ncclRecv(void* out, std::size_t count, int type, int peer, Comm* comm, void*) {
  return later([=, data = bytes_of(out)] {
    PMPI_Irecv(data, count * kWidths[type], MPI_BYTE, peer, 0, comm->mpi, &pending.emplace_back());
  });
}
}
