// Halo exchange: fills the ghost cells of each rank's block of a grid. A rank waits only for its
// neighbours in the grid.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/call.h"
#include "base/device.h"
#include "reduce/kernel.h"
#include "transport/exchange.h"

namespace mpijax {

// One axis of the grid, with ghost layers that are `width` cells thick.
struct HaloAxis {
  int neighbours[2];  // The ranks below and above; kNoRank at a non-periodic boundary.
  std::size_t width;
};

// One array that holds this rank's block, and is updated in place.
struct Field {
  std::byte* data;
  std::span<const std::int64_t> lengths;  // Along the grid's axes, including the ghost cells.
  std::size_t cell_bytes;
  const Kernel* sum;  // The kernel that adds cells, for the adjoint only.
};

struct HaloCall {
  const Call& call;
  const Device& device;
  std::span<const HaloAxis> axes;
  std::span<const Field> fields;
  // The adjoint adds each ghost cell to the cell that it was copied from, and zeroes the ghost
  // cell.
  bool is_adjoint;
};

// Halos runs the halo exchanges of one communicator, and owns their message buffers.
//
// The axes are exchanged one after another. Each axis also sends the ghost cells that earlier axes
// have filled, which fills the corners. A rank therefore sends two messages per axis instead of one
// to each of its 3^d - 1 neighbours. Neighbours must make their exchanges in the same order.
class Halos {
 public:
  // Construction is collective over `group`.
  // Collective over `group`. `nodes` holds the index of each rank's node.
  Halos(Group group, const std::vector<int>& nodes);

  // What one exchange sent, for the log and the profile.
  struct Traffic {
    std::optional<TransportKind> transport;  // Empty if no other rank was involved.
    std::size_t bytes_sent = 0;
  };
  Traffic run(const HaloCall& c);

 private:
  void run_axis(const HaloCall& c, std::size_t axis);
  void exchange_faces(const HaloCall& c, const HaloAxis& axis, std::size_t face_bytes);

  int rank_;
  Exchange exchange_;
  // `outgoing_` and `incoming_` hold two faces each: first the face that travels down the axis,
  // then the face that travels up. `addend_` holds this rank's cells while the adjoint adds to
  // them.
  std::vector<std::byte> outgoing_, incoming_, addend_;
  Traffic traffic_;
};

}  // namespace mpijax
