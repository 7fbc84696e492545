// The Python bindings for XLA's own collectives, for sharded programs.
#include "bindings/bindings.h"
#include "xla_bridge/backend.h"

namespace mpijax::bindings {

void add_xla_bridge(nb::module_& m) {
  m.def(
      "open_xla_bridge",
      [](std::int64_t id) { return reinterpret_cast<std::uintptr_t>(xla_bridge::open(id)); },
      "id"_a, without_gil);
  m.def("xla_bridge_is_started", &xla_bridge::is_started);
  m.def("announce_clique", &xla_bridge::announce, "members"_a);
}

}  // namespace mpijax::bindings
