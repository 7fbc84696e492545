#include "health/status_table.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string_view>

#include "mpi/api.h"
#include "shm/segment.h"

namespace mpijax::status_table {
namespace {

struct Count {
  std::atomic<std::uint64_t> key;  // 0 while unused
  std::atomic<std::uint64_t> value;
};

// One rank writes it, and others read it without waiting for that one, which may be dead.
struct Posting {
  using Words = std::array<std::uint64_t, 2>;

  void write(std::uint64_t identity, CommState comm_state) {
    const auto given = std::bit_cast<Words>(comm_state);
    ++version;
    key = identity;
    words[0] = given[0];
    words[1] = given[1];
    ++version;
  }

  // One that is being written reads as nothing yet.
  CommState read(std::uint64_t identity) const {
    const std::uint64_t before = version;
    const Words found{words[0], words[1]};
    const bool is_whole = key == identity && before % 2 == 0 && version == before;
    return std::bit_cast<CommState>(is_whole ? found : Words{});
  }

  std::atomic<std::uint64_t> key, version, words[2];
};

// The slot with this key, or else the first unused one, or else null.
template <class Slot, std::size_t kSize>
Slot* slot_for(Slot (&slots)[kSize], std::uint64_t key) {
  const auto found =
      std::ranges::find_if(slots, [&](const Slot& s) { return s.key == key || s.key == 0; });
  return found == std::end(slots) ? nullptr : found;
}

struct alignas(4096) Page {
  std::atomic<Stage> stage;
  std::atomic<int> status;
  Count turns[255];
  Posting standings[120];
  std::atomic<std::uint64_t> reason_identity;
  char reason[2048];
  alignas(128) std::atomic<std::uint64_t> postings;  // used on the first page only
  alignas(128) std::byte notes[kNoteBytes];

  Report report(Question question) {
    const Count* const turn = slot_for(turns, question.sequence_key);
    const Posting* const posting = slot_for(standings, question.identity);
    return {stage, turn ? turn->value.load() : UINT64_MAX,
            posting ? posting->read(question.identity) : CommState{}};
  }
};

struct Board {
  std::unique_ptr<shm::Segment> segment;
  std::vector<int> world_ranks;
  int rank;

  Page& page(int local_rank) const { return reinterpret_cast<Page*>(segment->data())[local_rank]; }
};

Board* board = nullptr;  // never destroyed: the watchdog runs until the end

Page page_without_board;

Page& own_page() { return board ? board->page(board->rank) : page_without_board; }
std::atomic<Stage>& own() { return own_page().stage; }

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
  postings = &board->page(0).postings;
  return true;
}

std::optional<int> local_rank_of(int world_rank) {
  if (!board) return {};
  const auto found = std::ranges::find(board->world_ranks, world_rank);
  if (found == board->world_ranks.end()) return {};
  return static_cast<int>(found - board->world_ranks.begin());
}

std::span<const int> local_ranks() { return board ? board->world_ranks : std::span<const int>(); }
int own_local_rank() { return board->rank; }
std::byte* notes_of(std::size_t local_rank) {
  return board->page(static_cast<int>(local_rank)).notes;
}

void advance(Stage stage) {
  for (Stage now = own(); now < stage && !own().compare_exchange_weak(now, stage);) {
  }
}

void clear_alarm() {
  Stage alarmed = Stage::kAlarmed;
  own().compare_exchange_strong(alarmed, Stage::kRunning);
}

Stage own_stage() { return own(); }

bool anyone_is_saving() {
  return board && std::ranges::any_of(board->world_ranks, [](int world_rank) {
           const Stage stage = board->page(*local_rank_of(world_rank)).stage;
           return stage != Stage::kRunning && stage != Stage::kFinished && !has_died(world_rank);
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

SequenceNumber::SequenceNumber(std::span<const int> world_ranks) {
  const std::string_view bytes(reinterpret_cast<const char*>(world_ranks.data()),
                               world_ranks.size_bytes());
  key_ = std::hash<std::string_view>{}(bytes) | 1;
  if (Count* const slot = slot_for(own_page().turns, key_)) {
    slot->key = key_;
    count_ = &slot->value;
  }
}

void post(std::uint64_t identity, CommState comm_state) {
  static std::size_t evicted = 0;
  auto& slots = own_page().standings;
  Posting* const slot = slot_for(slots, identity);
  (slot ? *slot : slots[evicted++ % std::size(slots)]).write(identity, comm_state);
  ++*postings;
}

void post_reason(std::uint64_t identity, std::string_view reason) {
  Page& page = own_page();
  page.reason_identity = 0;
  page.reason[reason.copy(page.reason, sizeof page.reason - 1)] = '\0';
  page.reason_identity = identity;
}

std::string reason_of(int world_rank, std::uint64_t identity) {
  const std::optional<int> local_rank = local_rank_of(world_rank);
  if (!local_rank) return {};
  const Page& page = board->page(*local_rank);
  if (page.reason_identity != identity) return {};
  std::string reason(page.reason);  // its last byte is always zero
  return page.reason_identity == identity ? reason : std::string();
}

Report own_report(Question question) { return own_page().report(question); }

std::optional<Report> report_on(int world_rank, Question question) {
  const std::optional<int> local_rank = local_rank_of(world_rank);
  if (!local_rank) return {};
  return board->page(*local_rank).report(question);
}

bool has_died(int world_rank) {
  const std::optional<int> local_rank = local_rank_of(world_rank);
  return local_rank && board->page(*local_rank).stage < Stage::kLeft && !is_alive(*local_rank);
}

}  // namespace mpijax::status_table
