// The wrapper that keeps means and half-precision reductions correct over several folds.
#include <algorithm>

#include "base/buffer.h"
#include "transport/transports.h"
#include "transport/wrapper.h"

namespace mpijax {
namespace {

bool has_partial_kernel(const Leaf& leaf) { return leaf.kernel && leaf.kernel->partial; }

// A Conversion (see wrapper.h) that replaces each kernel by its `partial`, and widens the data if
// the partial results have a wider type. `finish` converts the partial results to final results.
class Partials {
 public:
  static bool is_needed(const Collective& c) {
    return std::ranges::any_of(c.leaves, has_partial_kernel);
  }

  explicit Partials(const Collective& c)
      : leaves(c.leaves.begin(), c.leaves.end()), originals_(c.leaves) {
    for (Leaf& leaf : leaves) {
      if (!has_partial_kernel(leaf)) continue;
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
      if (!has_partial_kernel(leaf)) continue;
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
