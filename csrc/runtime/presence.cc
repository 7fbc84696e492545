#include "runtime/presence.h"

#include <fcntl.h>

#include <algorithm>
#include <string_view>

#include "mpi/api.h"
#include "shm/segment.h"

namespace mpijax::presence {
namespace {

struct Slot {
  std::atomic<std::uint64_t> key;  // 0 while unused
  std::atomic<std::uint64_t> count;
};

struct alignas(4096) Page {
  std::atomic<Stage> stage;
  std::atomic<int> status;
  Slot slots[255];
  alignas(64) std::byte notes[kNoteBytes];

  // The slot with this key, or else the first unused one, or else null.
  Slot* slot_for(std::uint64_t key) {
    Slot* const found =
        std::ranges::find_if(slots, [&](const Slot& s) { return s.key == key || s.key == 0; });
    return found == std::end(slots) ? nullptr : found;
  }
};

struct Board {
  std::unique_ptr<shm::Segment> segment;
  std::vector<int> world_ranks;
  int rank;

  Page& page(int local_rank) const { return reinterpret_cast<Page*>(segment->data())[local_rank]; }
};

Board* board = nullptr;  // never destroyed: the watchdog runs until the end

std::atomic<Stage> stage_without_board{Stage::kRunning};

std::atomic<Stage>& own() { return board ? board->page(board->rank).stage : stage_without_board; }

// Each rank locks one byte of the file. The kernel drops the lock when the process dies.
struct flock life_sign(int local_rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_start = local_rank;
  lock.l_len = 1;
  return lock;
}

bool is_alive(int local_rank) {
  struct flock lock = life_sign(local_rank);
  return local_rank == board->rank || fcntl(board->segment->file(), F_GETLK, &lock) != 0 ||
         lock.l_type != F_UNLCK;
}

}  // namespace

bool open(Group node, std::vector<int> world_ranks) {
  if (node.size == 1) return true;
  auto segment = shm::Segment::share(node, sizeof(Page));
  if (!segment) segment = shm::Segment::share(node, sizeof(Page), shm::Segment::kAnonymous);
  if (!segment) return false;
  struct flock lock = life_sign(node.rank);
  if (!mpi::all_agree(node.comm, fcntl(segment->file(), F_SETLK, &lock) == 0)) return false;
  board = new Board{std::move(segment), std::move(world_ranks), node.rank};
  return true;
}

std::optional<int> local_rank_of(int world_rank) {
  if (!board) return {};
  const auto found = std::ranges::find(board->world_ranks, world_rank);
  if (found == board->world_ranks.end()) return {};
  return static_cast<int>(found - board->world_ranks.begin());
}

std::span<const int> neighbours() { return board ? board->world_ranks : std::span<const int>(); }
int own_local_rank() { return board->rank; }
std::byte* notes_of(std::size_t local_rank) {
  return board->page(static_cast<int>(local_rank)).notes;
}

void advance(Stage stage) {
  for (Stage now = own(); now < stage && !own().compare_exchange_weak(now, stage);) {
  }
}

Stage own_stage() { return own(); }

Stage stage_of(int world_rank) {
  const std::optional<int> local_rank = local_rank_of(world_rank);
  return local_rank ? board->page(*local_rank).stage.load() : Stage::kRunning;
}

bool anyone_is_saving() {
  return board && std::ranges::any_of(board->world_ranks, [](int world_rank) {
           const Stage stage = stage_of(world_rank);
           return stage != Stage::kRunning && stage != Stage::kFinished &&
                  is_alive(*local_rank_of(world_rank));
         });
}

void post_status(int status) {
  if (board) board->page(board->rank).status = status;
}

int worst_status() {
  int worst = 0;
  for (int rank = 0; board && rank < std::ssize(board->world_ranks); ++rank)
    worst = std::max<int>(worst, board->page(rank).status);
  return worst;
}

Turns::Turns(std::span<const int> world_ranks) {
  const std::string_view bytes(reinterpret_cast<const char*>(world_ranks.data()),
                               world_ranks.size_bytes());
  key_ = std::hash<std::string_view>{}(bytes) | 1;
  if (Slot* const slot = board ? board->page(board->rank).slot_for(key_) : nullptr) {
    slot->key = key_;
    count_ = &slot->count;
  }
}

bool Turns::is_behind(int world_rank, std::uint64_t turn) const {
  const std::optional<int> local_rank = local_rank_of(world_rank);
  const Slot* const slot = local_rank ? board->page(*local_rank).slot_for(key_) : nullptr;
  return slot && slot->count < turn;
}

Fate fate_of(int world_rank) {
  const std::optional<int> local_rank = local_rank_of(world_rank);
  if (!local_rank || *local_rank == board->rank) return Fate::kPresent;
  if (board->page(*local_rank).stage >= Stage::kLeft) return Fate::kLeft;
  return is_alive(*local_rank) ? Fate::kPresent : Fate::kDied;
}

}  // namespace mpijax::presence
