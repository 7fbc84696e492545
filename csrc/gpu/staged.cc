// The staged transport, which copies GPU arrays through host buffers of bounded size and runs the
// collective on a host transport.
#include <algorithm>
#include <optional>

#include "base/buffer.h"
#include "base/settings.h"
#include "gpu/transports.h"

namespace mpijax::gpu {
namespace {

constexpr std::size_t kAlignment = 64;

// Returns the largest number of blocks that any rank reads or writes.
std::size_t max_blocks(const Collective& c, int size) {
  return in_place(c.kind) || c.kind == Kind::kShift ? 1 : size;
}

// Returns the most staging memory that a leaf needs on any rank.
std::size_t room_for(const Collective& c, const Leaf& leaf, int size) {
  return round_up(max_blocks(c, size) * c.longest * leaf.row_bytes, kAlignment);
}

// Returns the size of one staging buffer, which holds at least 128 bytes for each rank.
std::size_t capacity(int size) {
  return round_up(std::max<std::size_t>(settings.staging_bytes, 128 * size), kAlignment);
}

// A part of a collective that fits into the staging buffers, with the copies from the device
// (`downloads`) and back to the device (`uploads`).
struct Piece {
  struct Copy {
    std::byte* host;
    const std::byte* array;
    std::size_t bytes;
  };
  Collective collective;
  std::vector<Leaf> leaves = {};
  std::vector<Rows> sent = {}, received = {};
  std::vector<Copy> downloads = {}, uploads = {};
};

// Splits a collective into pieces, in the same way on all ranks. A piece holds either as many whole
// leaves as fit, or the same byte range (a window) of every block of one large leaf.
class Splitter {
 public:
  Splitter(const Collective& c, int size) : c_(c), size_(size) {}

  bool done() const { return started_ && leaf_ == c_.leaves.size(); }

  // Returns the next piece, laid out in the staging buffers `in` and `out`.
  Piece next(std::byte* in, std::byte* out) {
    started_ = true;
    Piece piece{c_};
    if (in_place(c_.kind)) out = in;
    std::size_t used = 0;
    for (; leaf_ < c_.leaves.size(); ++leaf_) {
      const Leaf& leaf = c_.leaves[leaf_];
      const std::size_t room = room_for(c_, leaf, size_);
      if (used + room > capacity(size_)) break;
      piece.leaves.push_back({in + used, out + used, leaf.row_bytes, leaf.kernel});
      piece.downloads.push_back({in + used, leaf.in, c_.in_rows * leaf.row_bytes});
      piece.uploads.push_back({out + used, leaf.out, c_.out_rows * leaf.row_bytes});
      used += room;
    }
    if (piece.leaves.empty() && !done()) cut_window(piece, in, out);
    piece.collective.leaves = piece.leaves;
    return piece;
  }

 private:
  // Fills `piece` with the next window of the current leaf.
  void cut_window(Piece& piece, std::byte* in, std::byte* out) {
    const Leaf& leaf = c_.leaves[leaf_];
    const std::size_t width = leaf.kernel ? leaf.kernel->width : 1;
    const std::size_t block = c_.longest * leaf.row_bytes;
    const std::size_t window =
        std::min(capacity(size_) / max_blocks(c_, size_) / width * width, block - start_);
    if (c_.ragged) {  // The blocks' windows differ in size, so the piece uses rows of one byte.
      Collective& c = piece.collective;
      piece.leaves.push_back({in, out, 1});
      c.in_rows = cut_blocks(c_.sent, leaf.in, in, window, piece.sent, piece.downloads);
      c.out_rows = cut_blocks(c_.received, leaf.out, out, window, piece.received, piece.uploads);
      c.sent = piece.sent;
      c.received = piece.received;
      c.longest = window;
    } else {
      piece.leaves.push_back({in, out, window, leaf.kernel});
      for (std::size_t row = 0; row < c_.in_rows; ++row) {
        piece.downloads.push_back(
            {in + row * window, leaf.in + row * leaf.row_bytes + start_, window});
      }
      for (std::size_t row = 0; row < c_.out_rows; ++row) {
        piece.uploads.push_back(
            {out + row * window, leaf.out + row * leaf.row_bytes + start_, window});
      }
    }
    start_ = (start_ + window) % block;
    leaf_ += start_ == 0;
  }

  // Lays the blocks' windows out consecutively in `host`, appends their positions to `cut` and
  // their copies to `copies`, and returns their total size.
  std::size_t cut_blocks(std::span<const Rows> blocks, const std::byte* array, std::byte* host,
                         std::size_t window, std::vector<Rows>& cut,
                         std::vector<Piece::Copy>& copies) const {
    const std::size_t row_bytes = c_.leaves[leaf_].row_bytes;
    std::size_t used = 0;
    for (const Rows& rows : blocks) {
      const std::size_t bytes =
          std::clamp(rows.count * row_bytes, start_, start_ + window) - start_;
      const std::byte* const from = bytes ? array + rows.first * row_bytes + start_ : nullptr;
      // A gather sends the same block to every peer, so that block is copied only once.
      if (bytes && !copies.empty() && copies.back().array == from) {
        cut.push_back({used - bytes, bytes});
        continue;
      }
      cut.push_back({used, bytes});
      if (bytes) copies.push_back({host + used, from, bytes});
      used += bytes;
    }
    return used;
  }

  const Collective& c_;
  int size_;
  bool started_ = false;
  std::size_t leaf_ = 0, start_ = 0;
};

class Staged : public DeviceTransport {
 public:
  Staged(Transport& host, int rank, int size) : host_(host), rank_(rank), size_(size) {}

  TransportKind kind() const override { return TransportKind::kStaged; }
  std::string name() const override { return staged_name(host_.kind()); }

  // Pipelines the pieces through two pairs of buffers. While the host transport works on one piece,
  // the stream uploads the previous piece and downloads the next piece. The stream's order keeps a
  // pair of buffers from being reused too early.
  void run(const Collective& c) override {
    const Device& device = *c.device;
    const std::size_t room = capacity(size_);
    std::byte* const memory = staging_memory(device, 4 * room);
    const bool reads = c.kind != Kind::kBcast || rank_ == c.root;
    const bool writes =
        c.kind == Kind::kBcast ? !reads : c.kind != Kind::kReduce || rank_ == c.root;

    Splitter splitter(c, size_);
    Event arrived[] = {Event(device), Event(device)};
    std::optional<Piece> pieces[2];
    const auto fetch = [&](int slot) {
      pieces[slot].reset();
      if (splitter.done()) return;
      pieces[slot] = splitter.next(memory + 2 * slot * room, memory + (2 * slot + 1) * room);
      for (const Piece::Copy& copy : pieces[slot]->downloads) {
        if (reads) device.to_host(copy.host, copy.array, copy.bytes);
      }
      arrived[slot].record();
    };
    fetch(0);
    fetch(1);
    for (int slot = 0; pieces[slot]; slot ^= 1) {
      arrived[slot].wait();
      host_.run(pieces[slot]->collective);
      for (const Piece::Copy& copy : pieces[slot]->uploads) {
        if (writes) device.from_host(const_cast<std::byte*>(copy.array), copy.host, copy.bytes);
      }
      fetch(slot);
    }
    device.wait();  // The next call may use the buffers from another stream.
  }

 private:
  Transport& host_;
  int rank_, size_;
};

}  // namespace

bool needs_pieces(const Collective& c, int size) {
  std::size_t room = 0;
  for (const Leaf& leaf : c.leaves) room += room_for(c, leaf, size);
  return room > capacity(size);
}

DeviceTransportPtr make_staged(Transport& host, int rank, int size) {
  return std::make_unique<Staged>(host, rank, size);
}

}  // namespace mpijax::gpu
