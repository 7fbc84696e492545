#include <algorithm>

#include "base/buffer.h"
#include "transport/transports.h"
#include "transport/wrapper.h"

namespace mpijax {
namespace {

bool in_parts(const Leaf& leaf) { return leaf.kernel && leaf.kernel->partial; }

class Partials {
 public:
  static bool is_needed(const Collective& c) { return std::ranges::any_of(c.leaves, in_parts); }

  explicit Partials(const Collective& c)
      : leaves(c.leaves.begin(), c.leaves.end()), originals_(c.leaves) {
    for (Leaf& leaf : leaves) {
      if (!in_parts(leaf)) continue;
      const Kernel& kernel = *leaf.kernel;
      leaf.kernel = kernel.partial;
      if (!kernel.widen) continue;
      const std::size_t count = leaf.row_bytes / kernel.width;
      leaf.row_bytes = count * kernel.partial->width;
      std::byte* const wide = buffers_.emplace_back(allocate(c.in_rows * leaf.row_bytes)).get();
      kernel.widen(wide, leaf.in, c.in_rows * count);
      leaf.in = wide;
      leaf.out = in_place(c.kind) ? wide : buffers_.emplace_back(allocate(leaf.row_bytes)).get();
    }
  }

  void finish(int size) const {
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const Leaf& leaf = originals_[i];
      if (!in_parts(leaf)) continue;
      leaf.kernel->finish(leaf.out, leaves[i].out, size, leaf.row_bytes / leaf.kernel->width);
    }
  }

  std::vector<Leaf> leaves;

 private:
  std::span<const Leaf> originals_;
  std::vector<Buffer> buffers_;
};

}  // namespace

TransportPtr accumulating(TransportPtr inner, int size) {
  return std::make_unique<Converting<Partials>>(std::move(inner), size);
}

}  // namespace mpijax
