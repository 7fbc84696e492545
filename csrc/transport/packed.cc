// The wrapper that packs the small leaves of a pytree into one buffer.
#include <algorithm>

#include "base/buffer.h"
#include "transport/transports.h"
#include "transport/wrapper.h"

namespace mpijax {
namespace {

// Above this size, packing and unpacking a block costs more than sending it separately.
constexpr std::size_t kSmallBlock = 32 << 10;

// A Conversion (see wrapper.h) that packs the small leaves that share a kernel into one leaf. Row i
// of the packed leaf is the concatenation of row i of each member.
class Packs {
 public:
  static bool is_needed(const Collective& c) { return c.leaves.size() > 1; }

  explicit Packs(const Collective& c) : out_rows_(c.out_rows) {
    for (const Leaf& leaf : c.leaves) {
      if (c.longest * leaf.row_bytes > kSmallBlock) {
        leaves.push_back(leaf);
        continue;
      }
      auto pack = std::ranges::find(packs_, leaf.kernel, &Pack::kernel);
      if (pack == packs_.end()) pack = packs_.insert(pack, {leaf.kernel});
      pack->members.push_back(leaf);
    }
    for (Pack& pack : packs_) leaves.push_back(fill(pack, c.with(pack.members)));
  }

  void finish(int) const {
    for (const Pack& pack : packs_) {
      const std::byte* at = pack.out;
      for (std::size_t row = 0; row < out_rows_; ++row) {
        for (const Leaf& leaf : pack.members) {
          copy_bytes(leaf.out + row * leaf.row_bytes, at, leaf.row_bytes);
          at += leaf.row_bytes;
        }
      }
    }
  }

  std::vector<Leaf> leaves;

 private:
  struct Pack {
    const Kernel* kernel;
    std::vector<Leaf> members = {};
    Buffer memory = {};
    std::byte* out = nullptr;
  };

  // Allocates the pack's buffer, copies the members' input into it, and returns the packed leaf.
  static Leaf fill(Pack& pack, const Collective& c) {
    const std::size_t row_bytes = c.row_bytes();
    const std::size_t out_start = in_place(c.kind) ? 0 : round_up(c.in_rows * row_bytes + 1, 64);
    pack.memory = allocate(out_start + c.out_rows * row_bytes);
    pack.out = pack.memory.get() + out_start;
    std::byte* at = pack.memory.get();
    for (std::size_t row = 0; row < c.in_rows; ++row) {
      for (const Leaf& leaf : c.leaves) {
        copy_bytes(at, leaf.in + row * leaf.row_bytes, leaf.row_bytes);
        at += leaf.row_bytes;
      }
    }
    return {pack.memory.get(), pack.out, row_bytes, pack.kernel};
  }

  std::size_t out_rows_;
  std::vector<Pack> packs_;
};

}  // namespace

TransportPtr packed(TransportPtr inner, int size) {
  return std::make_unique<Converting<Packs>>(std::move(inner), size);
}

}  // namespace mpijax
