// The handler of the halo exchange on a grid.
#include "handlers/operations.h"

namespace mpijax::operations {

// The option "widths" holds the ghost width of each grid axis, and "neighbours" holds the ranks
// below and above on each axis. The grid's axes are the leading axes of each operand.
void exchange(const Frame& frame) {
  const auto widths = frame.option<Integers>("widths"),
             neighbours = frame.option<Integers>("neighbours");
  const bool is_adjoint = frame.option("is_adjoint");
  require(widths.size() > 0 && neighbours.size() == 2 * widths.size(),
          "two neighbours for each axis");
  for (const std::int64_t rank : neighbours)
    require(kNoRank <= rank && rank < frame.comm.group.size, "a rank of the communicator");
  auto& axes = frame.comm.scratch.axes;
  axes.clear();
  for (std::size_t i = 0; i < widths.size(); ++i) {
    axes.push_back({{static_cast<int>(neighbours[2 * i]), static_cast<int>(neighbours[2 * i + 1])},
                    static_cast<std::size_t>(widths[i])});
  }

  auto& fields = frame.comm.scratch.fields;
  fields.clear();
  for (std::size_t i = 0; i < frame.num_results(); ++i) {
    const Array in = frame.arg(i), out = frame.result(i);
    const auto lengths = out.buffer.dimensions();
    require(in.bytes == out.bytes && lengths.size() >= axes.size(), "blocks of the grid");
    if (in.data != out.data) frame.device.copy(out.data, in.data, in.bytes);
    std::size_t cell_bytes = ffi::ByteWidth(out.buffer.element_type());
    for (std::size_t axis = 0; axis < lengths.size(); ++axis) {
      if (axis >= axes.size()) cell_bytes *= lengths[axis];
      require(axis >= axes.size() || (0 <= widths[axis] && widths[axis] <= lengths[axis] / 3),
              "blocks whose interior is at least as thick as their ghost layers");
    }
    fields.push_back({out.data,
                      {lengths.begin(), axes.size()},
                      cell_bytes,
                      is_adjoint ? frame.kernel(i, out, cell_bytes) : nullptr});
  }

  const auto traffic = frame.comm.exchange({frame.call, frame.device, axes, fields, is_adjoint});
  frame.usage.bytes = traffic.bytes_sent;
  if (settings.log)
    frame.usage.transport = traffic.transport ? transport_name(*traffic.transport) : "local";
}

}  // namespace mpijax::operations
