// Fills the ghost cells of blocks of a grid, waiting for the neighbours only.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/call.h"
#include "base/device.h"
#include "reduce/kernel.h"
#include "transport/exchange.h"

namespace mpijax {

struct HaloAxis {
  int neighbours[2];  // below and above; kNobody at an open end
  std::size_t width;
};

struct Field {
  std::byte* data;
  std::span<const std::int64_t> lengths;  // along the grid's axes, with the ghost cells
  std::size_t cell_bytes;
  const Kernel* sum;  // for the adjoint
};

struct HaloCall {
  const Call& call;
  const Device& device;
  std::span<const HaloAxis> axes;
  std::span<const Field> fields;
  // Adds the ghost cells to the cells that they are copies of, and sets them to zero.
  bool is_adjoint;
};

// The axes take sequence. Each passes on the ghost cells that earlier ones have filled, which
// brings the corners along: a rank sends two messages for each axis, not one for each of 3^d - 1
// neighbours.
class Halos {
 public:
  // Collective.
  Halos(Group group, const std::vector<int>& nodes);

  struct Traffic {
    std::optional<TransportKind> transport;  // Empty if no other rank was involved.
    std::size_t bytes_sent = 0;
  };
  Traffic run(const HaloCall& c);

 private:
  void run_axis(const HaloCall& c, std::size_t axis);
  void trade(const HaloCall& c, const HaloAxis& axis, std::size_t face_bytes);

  int rank_;
  Exchange exchange_;
  // Two faces each: those going down and up, and those that were sent down and up to this rank.
  std::vector<std::byte> outgoing_, incoming_, addend_;
  Traffic traffic_;
};

}  // namespace mpijax
