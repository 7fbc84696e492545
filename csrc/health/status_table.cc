// The layout of the status table in shared memory, and the functions that read and write it.
#include "health/status_table.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "health/growing_map.h"
#include "mpi/api.h"
#include "platform/processor.h"
#include "platform/system.h"
#include "shm/segment.h"

namespace mpijax::status_table {
namespace {

// The counter of a SequenceNumber.
struct SequenceSlot {
  std::atomic<std::uint64_t> key;  // 0 if the slot is free.
  std::atomic<std::uint64_t> value;
};

// A CommState behind a sequence lock: `version` is odd during a write. One rank writes the slot.
// The other ranks never wait or retry, because the writer may have died during a write.
struct CommStateSlot {
  using Words = std::array<std::uint64_t, 2>;

  void write(std::uint64_t identity, CommState comm_state) {
    const auto given = std::bit_cast<Words>(comm_state);
    ++version;
    key = identity;
    words[0] = given[0];
    words[1] = given[1];
    ++version;
  }

  // Returns the state, or all zeros if the slot is being written or belongs to another
  // communicator.
  CommState read(std::uint64_t identity) const {
    const std::uint64_t before = version;
    const Words found{words[0], words[1]};
    const bool is_whole = key == identity && before % 2 == 0 && version == before;
    return std::bit_cast<CommState>(is_whole ? found : Words{});
  }

  std::atomic<std::uint64_t> key, version, words[2];
};

// Everything that one rank publishes.
struct RankEntry {
  std::atomic<Stage> stage;
  std::atomic<int> status;  // The exit status of the rank's failure, or 0.
  GrowingMap<SequenceSlot> sequence_numbers;
  GrowingMap<CommStateSlot> comm_states;
  std::atomic<std::uint64_t> reason_identity;  // The communicator of `reason`; 0 during a write.
  char reason[2048];
  // These two fields are used only in the entry of local rank 0. `added_bytes` is the size of the
  // memory that the ranks have appended to the table's file.
  alignas(platform::kLargestCacheLine) std::atomic<std::uint64_t> update_count;
  std::atomic<std::size_t> added_bytes;
  alignas(platform::kLargestCacheLine) std::byte deadlock_state[kDeadlockStateBytes];

  Report report(Query query) {
    const SequenceSlot* const counter = sequence_numbers.find(query.sequence_key);
    const CommStateSlot* const slot = comm_states.find(query.identity);
    const std::uint64_t without_counter = sequence_numbers.is_incomplete() ? UINT64_MAX : 0;
    return {stage, counter ? counter->value.load() : without_counter,
            slot ? slot->read(query.identity) : CommState{}};
  }
};

// The table's file can grow to this size for each rank.
constexpr std::size_t kMaxBytesPerRank = 16 << 20;

// The file holds the ranks' entries, followed by the memory that their maps have added.
struct Table {
  std::unique_ptr<shm::Segment> segment;
  // A mapping that extends past the end of the file, so that no rank has to map the file again when
  // another rank appends to it.
  std::span<std::byte> memory;
  std::vector<int> world_ranks;
  int rank;

  RankEntry& entry(int local_rank) const {
    return reinterpret_cast<RankEntry*>(memory.data())[local_rank];
  }

  // Appends zeroed bytes to the file and returns their address, or null if there is no room.
  void* append(std::size_t bytes) const {
    const std::size_t offset =
        world_ranks.size() * sizeof(RankEntry) + entry(0).added_bytes.fetch_add(bytes);
    const bool has_room =
        offset + bytes <= memory.size() && platform::reserve(segment->file(), offset, bytes);
    return has_room ? &memory[offset] : nullptr;
  }
};

// The watchdog thread is already running when the table is opened, so the pointer is atomic. The
// table is never destroyed, because that thread runs until the process ends.
std::atomic<Table*> opened_table{nullptr};
Table* table() { return opened_table.load(std::memory_order_acquire); }

// This rank's entry if there is no shared table. Ranks on other nodes can still query the entry.
RankEntry private_entry;

// Guards the writes to this rank's maps, because XLA's threads also create communicators.
std::mutex& maps_mutex = *new std::mutex;

// Returns zeroed memory for this rank's maps, or null. The memory is never freed.
void* allocate_slots(std::size_t bytes) {
  return table() ? table()->append(bytes) : std::calloc(bytes, 1);
}

RankEntry& own_entry() { return table() ? table()->entry(table()->rank) : private_entry; }
std::atomic<Stage>& own() { return own_entry().stage; }

// Returns the file lock that shows that a rank is alive. Each rank locks one byte of the table's
// file, and the kernel releases that lock when the process dies.
struct flock liveness_lock(int local_rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_start = local_rank;
  lock.l_len = 1;
  return lock;
}

bool is_alive(int local_rank) {
  struct flock lock = liveness_lock(local_rank);
  return local_rank == table()->rank || fcntl(table()->segment->file(), F_GETLK, &lock) != 0 ||
         lock.l_type != F_UNLCK;
}

}  // namespace

bool open(Group node, std::vector<int> world_ranks) {
  if (node.size == 1) return true;
  auto segment = shm::Segment::share(node, sizeof(RankEntry));
  // The table is small and failures depend on it, so look further if settings.shm_dir is unusable.
  for (const auto source : {shm::Segment::kAnonymous, shm::Segment::kNamedInSystemFolder}) {
    if (!segment) segment = shm::Segment::share(node, sizeof(RankEntry), source);
  }
  if (!segment) return false;
  struct flock lock = liveness_lock(node.rank);
  const std::size_t bytes = kMaxBytesPerRank * node.size;
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, segment->file(), 0);
  const bool is_ready = memory != MAP_FAILED && fcntl(segment->file(), F_SETLK, &lock) == 0;
  if (!mpi::all_agree(node.comm, is_ready)) {
    if (memory != MAP_FAILED) munmap(memory, bytes);
    return false;
  }
  opened_table = new Table{std::move(segment),
                           {static_cast<std::byte*>(memory), bytes},
                           std::move(world_ranks),
                           node.rank};
  update_count = &table()->entry(0).update_count;
  return true;
}

std::optional<int> local_rank_of(int world_rank) {
  if (!table()) return {};
  const auto found = std::ranges::find(table()->world_ranks, world_rank);
  if (found == table()->world_ranks.end()) return {};
  return static_cast<int>(found - table()->world_ranks.begin());
}

std::span<const int> local_ranks() {
  return table() ? table()->world_ranks : std::span<const int>();
}
int own_local_rank() { return table()->rank; }
std::byte* deadlock_state_of(std::size_t local_rank) {
  return table()->entry(static_cast<int>(local_rank)).deadlock_state;
}

void advance(Stage stage) {
  for (Stage now = own(); now < stage && !own().compare_exchange_weak(now, stage);) {
  }
}

void clear_error_stage() {
  Stage alarmed = Stage::kHandlingError;
  own().compare_exchange_strong(alarmed, Stage::kRunning);
}

Stage own_stage() { return own(); }

bool any_local_rank_is_exiting() {
  return table() && std::ranges::any_of(table()->world_ranks, [](int world_rank) {
           const Stage stage = table()->entry(*local_rank_of(world_rank)).stage;
           return stage != Stage::kRunning && stage != Stage::kFinished && !has_died(world_rank);
         });
}

void publish_exit_status(int status) {
  if (table()) table()->entry(table()->rank).status = status;
}

int worst_status() {
  int worst = 0;
  for (int rank = 0; table() && rank < std::ssize(table()->world_ranks); ++rank)
    worst = std::max<int>(worst, table()->entry(rank).status);
  return worst;
}

SequenceNumber::SequenceNumber(std::span<const int> world_ranks) {
  const std::string_view bytes(reinterpret_cast<const char*>(world_ranks.data()),
                               world_ranks.size_bytes());
  key_ = std::hash<std::string_view>{}(bytes) | 1;
  const std::lock_guard lock(maps_mutex);
  if (SequenceSlot* const slot = own_entry().sequence_numbers.slot_for(key_, allocate_slots)) {
    slot->key = key_;
    count_ = &slot->value;
  }
}

void publish(std::uint64_t identity, CommState comm_state) {
  const std::lock_guard lock(maps_mutex);
  GrowingMap<CommStateSlot>& states = own_entry().comm_states;
  CommStateSlot* const slot = states.slot_for(identity, allocate_slots);
  (slot ? *slot : states.slot_to_overwrite(identity)).write(identity, comm_state);
  ++*update_count;
}

void publish_reason(std::uint64_t identity, std::string_view reason) {
  RankEntry& entry = own_entry();
  entry.reason_identity = 0;
  entry.reason[reason.copy(entry.reason, sizeof entry.reason - 1)] = '\0';
  entry.reason_identity = identity;
}

std::string reason_of(int world_rank, std::uint64_t identity) {
  const std::optional<int> local_rank = local_rank_of(world_rank);
  if (!local_rank) return {};
  const RankEntry& entry = table()->entry(*local_rank);
  if (entry.reason_identity != identity) return {};
  // The last byte of the array is always zero, so this read is bounded even during a write.
  std::string reason(entry.reason);
  return entry.reason_identity == identity ? reason : std::string();
}

Report own_report(Query query) { return own_entry().report(query); }

std::optional<Report> report_on(int world_rank, Query query) {
  const std::optional<int> local_rank = local_rank_of(world_rank);
  if (!local_rank) return {};
  return table()->entry(*local_rank).report(query);
}

bool has_died(int world_rank) {
  const std::optional<int> local_rank = local_rank_of(world_rank);
  return local_rank && table()->entry(*local_rank).stage < Stage::kNoMoreCalls &&
         !is_alive(*local_rank);
}

}  // namespace mpijax::status_table
