// The Python bindings for the watchdog and the status of other ranks.
#include "runtime/watchdog.h"
#include "bindings/bindings.h"
#include "health/deadlock.h"
#include "health/remote_status.h"
#include "journal/journal.h"
#include "mpi/api.h"

namespace mpijax::bindings {

void add_watchdog(nb::module_& m) {
  m.def(
      "open_remote_status", [](std::int64_t handle) { remote_status::open(mpi::handle(handle)); },
      "handle"_a);
  m.def(
      "open_status_table",
      [](std::int64_t handle, int rank, std::vector<int> world_ranks) {
        const Group node{mpi::handle(handle), rank, static_cast<int>(world_ranks.size())};
        return status_table::open(node, std::move(world_ranks));
      },
      "handle"_a, "rank"_a, "world_ranks"_a, without_gil);
  m.def("start_watchdog", &watchdog::start);
  m.def("set_joining", &watchdog::set_joining, "joining"_a);
  m.def("set_deadlock_delay", &deadlock::set_delay, "seconds"_a);
  m.def("hook_ctrl_c", &watchdog::hook_ctrl_c);
  m.def("set_interrupted", &watchdog::set_interrupted, "interrupted"_a);
  m.def(
      "watch",
      [](std::string_view what, std::string_view site, nb::typed<nb::callable, void()> blocking) {
        const journal::Activity activity(journal::kNoCommunicator, {what, site, 0});
        blocking();
      },
      "what"_a, "site"_a, "blocking"_a);
}

}  // namespace mpijax::bindings
