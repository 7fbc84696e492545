// Implements the halo exchange: packs the faces of a block, exchanges them, and unpacks them.
#include "transport/halos.h"

#include "base/collective.h"
#include "base/hash.h"

namespace mpijax {
namespace {

enum Side { kBelow, kAbove };
enum Layer { kGhost, kEdge };  // The edge is the outermost layer of a rank's own cells.

// Each field's part of a message is aligned, so that the adjoint can add to it in place.
constexpr std::size_t kAlignment = 16;

// The cells of one field that are sent or received across one side of the block. The cells are
// visited in runs that are contiguous in memory.
class Face {
 public:
  Face(const Field& field, std::span<const HaloAxis> axes, std::size_t axis, int side, Layer layer)
      : field_(field), axes_(axes), axis_(axis), side_(side), layer_(layer) {}

  std::size_t bytes() const {
    std::size_t bytes = field_.cell_bytes;
    for (std::size_t i = 0; i < axes_.size(); ++i) bytes *= range(i).count;
    return bytes;
  }

  // Returns a hash of `seed` and the face's shape.
  std::uint64_t hash_shape(std::uint64_t seed) const {
    for (std::size_t i = 0; i < axes_.size(); ++i) seed = combine_hashes(seed, range(i).count);
    return seed;
  }

  void pack(const Device& device, std::byte* to) const {
    const bool is_gpu = device.is_gpu();
    for_each_run([&](const std::byte* run, std::size_t bytes) {
      is_gpu ? device.to_host(to, run, bytes) : copy_run(to, run, bytes);
      to += bytes;
    });
  }

  void unpack(const Device& device, const std::byte* from) const {
    const bool is_gpu = device.is_gpu();
    for_each_run([&](std::byte* run, std::size_t bytes) {
      is_gpu ? device.from_host(run, from, bytes) : copy_run(run, from, bytes);
      from += bytes;
    });
  }

  void zero(const Device& device) const {
    for_each_run([&](std::byte* run, std::size_t bytes) { device.zero(run, bytes); });
  }

 private:
  // On a face across the last axis, a run is a single number. Constant sizes let the compiler
  // inline the copy, where calling memcpy would take most of the time.
  static void copy_run(std::byte* to, const std::byte* from, std::size_t bytes) {
    bytes == 4   ? copy_bytes(to, from, 4)
    : bytes == 8 ? copy_bytes(to, from, 8)
                 : copy_bytes(to, from, bytes);
  }

  // Returns the face's index range along axis `i`. The range includes the ghost cells of earlier
  // axes on the sides that have a neighbour.
  Rows range(std::size_t i) const {
    const std::size_t length = field_.lengths[i], width = axes_[i].width;
    if (i == axis_) {
      const std::size_t inset = layer_ == kEdge ? width : 0;
      return {side_ == kBelow ? inset : length - width - inset, width};
    }
    const auto margin = [&](Side side) {
      return i < axis_ && axes_[i].neighbours[side] != kNoRank ? 0 : width;
    };
    return {margin(kBelow), length - margin(kBelow) - margin(kAbove)};
  }

  template <class Visit>
  void for_each_run(const Visit& visit) const {
    if (bytes() != 0) visit_runs(0, 0, range(axes_.size() - 1), visit);
  }

  // Recurses over the axes from `i` on. `outer` is the flat index along the axes before `i`, and
  // `last` is the range along the last axis.
  template <class Visit>
  void visit_runs(std::size_t i, std::size_t outer, Rows last, const Visit& visit) const {
    const std::size_t cell = field_.cell_bytes, row = field_.lengths.back() * cell;
    std::byte* const start = field_.data + last.first * cell;
    if (axes_.size() == 1) return visit(start, last.count * cell);
    const Rows rows = range(i);
    const std::size_t first = outer * field_.lengths[i] + rows.first;
    for (std::size_t index = first; index < first + rows.count; ++index) {
      i + 2 == axes_.size() ? visit(start + index * row, last.count * cell)
                            : visit_runs(i + 1, index, last, visit);
    }
  }

  const Field& field_;
  std::span<const HaloAxis> axes_;
  std::size_t axis_;
  int side_;
  Layer layer_;
};

void grow(std::vector<std::byte>& buffer, std::size_t bytes) {
  if (buffer.size() < bytes) buffer.resize(bytes);
}

}  // namespace

Halos::Halos(Group group, const std::vector<int>& nodes)
    : rank_(group.rank), exchange_(group, nodes) {}

Halos::Traffic Halos::run(const HaloCall& c) {
  traffic_ = {};
  c.device.wait();
  for (std::size_t i = 0; i < c.axes.size(); ++i)
    run_axis(c, c.is_adjoint ? c.axes.size() - 1 - i : i);
  return traffic_;
}

void Halos::run_axis(const HaloCall& c, std::size_t axis) {
  const HaloAxis& along = c.axes[axis];
  if (along.width == 0) return;
  // The message across each side ends with a label, which is a hash of the call and of the faces'
  // shapes. The size of a message does not tell those shapes, and the call's signature leaves them
  // out, because they need to agree only between neighbours.
  std::uint64_t label = c.call.signature;
  std::size_t data_bytes = 0;
  for (const Field& field : c.fields) {
    const Face face(field, c.axes, axis, kBelow, kEdge);
    data_bytes = round_up(data_bytes, kAlignment) + face.bytes();
    label = face.hash_shape(label);
  }
  const std::size_t face_bytes = round_up(data_bytes + sizeof label, kAlignment);
  grow(outgoing_, 2 * face_bytes);
  grow(incoming_, 2 * face_bytes);

  // Calls visit(face, field, side, offset in the message) on each side that has a neighbour.
  const auto for_each_face = [&](Layer layer, auto visit) {
    for (const int side : {kBelow, kAbove}) {
      if (along.neighbours[side] == kNoRank) continue;
      std::size_t offset = 0;
      for (const Field& field : c.fields) {
        const Face face(field, c.axes, axis, side, layer);
        visit(face, field, side, offset);
        offset += round_up(face.bytes(), kAlignment);
      }
    }
  };

  for_each_face(c.is_adjoint ? kGhost : kEdge,
                [&](const Face& face, const Field&, int side, std::size_t offset) {
                  face.pack(c.device, outgoing_.data() + side * face_bytes + offset);
                  if (c.is_adjoint) face.zero(c.device);
                });
  c.device.finish_copies();
  for (const int side : {kBelow, kAbove})
    std::memcpy(outgoing_.data() + (side + 1) * face_bytes - sizeof label, &label, sizeof label);
  exchange_faces(c, along, face_bytes);
  for (const int side : {kBelow, kAbove}) {
    const int neighbour = along.neighbours[side];
    if (neighbour == kNoRank) continue;
    if (neighbour != rank_) traffic_.bytes_sent += round_up(data_bytes, kAlignment);
    if (std::memcmp(incoming_.data() + (2 - side) * face_bytes - sizeof label, &label,
                    sizeof label)) {
      throw Error("mismatch: rank ", neighbour, " made a different call, or its face across axis ",
                  axis,
                  " has a different shape. Neighbours must pass the same dtypes and widths, "
                  "and blocks with the same lengths along their common face.");
    }
  }
  for_each_face(c.is_adjoint ? kEdge : kGhost,
                [&](const Face& face, const Field& field, int side, std::size_t offset) {
                  std::byte* const arrived = incoming_.data() + (1 - side) * face_bytes + offset;
                  if (c.is_adjoint) {
                    grow(addend_, face.bytes());
                    face.pack(c.device, addend_.data());
                    c.device.finish_copies();
                    const void* const terms[] = {addend_.data(), arrived};
                    field.sum->fold(arrived, terms, 2, face.bytes() / field.sum->width);
                  }
                  face.unpack(c.device, arrived);
                });
  c.device.finish_copies();
}

void Halos::exchange_faces(const HaloCall& c, const HaloAxis& axis, std::size_t face_bytes) {
  const auto [below, above] = axis.neighbours;
  // On a periodic axis with a single rank, the rank is its own neighbour.
  if (below == rank_) return outgoing_.swap(incoming_);
  shm::Message sends[2], receives[2];
  std::size_t count = 0;
  const auto add = [&](int peer, std::size_t sent_at, std::size_t received_at, std::size_t bytes) {
    if (peer == kNoRank) return;
    sends[count] = {peer, {outgoing_.data() + sent_at, bytes}, c.call.signature};
    receives[count++] = {peer, {incoming_.data() + received_at, bytes}, c.call.signature};
  };
  if (below == above) {
    // Exchange allows one message per peer, so both faces travel together.
    add(below, 0, 0, 2 * face_bytes);
  } else {
    add(below, 0, face_bytes, face_bytes);
    add(above, face_bytes, 0, face_bytes);
  }
  if (count != 0) traffic_.transport = exchange_.run({sends, count}, {receives, count});
}

}  // namespace mpijax
