// The Python bindings for the shutdown of a rank.
#include "health/shutdown.h"
#include "bindings/bindings.h"
#include "health/remote_status.h"
#include "runtime/requests.h"

namespace mpijax::bindings {

void add_shutdown(nb::module_& m) {
  m.def(
      "prepare_shutdown",
      [](bool finalize, bool mpi4py_finalizes) {
        shutdown::prepare(finalize, mpi4py_finalizes);
        // Exit functions run in reverse order of registration, so ours runs before mpi4py's.
        if (Py_AtExit(shutdown::after_python) != 0)
          throw Error("cannot register the shutdown function: Python's Py_AtExit table is full");
      },
      "finalize"_a, "mpi4py_finalizes"_a);
  m.def(
      "join_shutdown",
      [](std::int64_t handle, bool all_ranks_are_local) {
        shutdown::join(mpi::handle(handle), all_ranks_are_local);
      },
      "handle"_a, "all_ranks_are_local"_a);
  m.def("begin_shutdown", &shutdown::begin, "may_abort"_a);
  m.def("fail", &shutdown::fail, "status"_a, "how"_a);
  m.def("leave", [] { status_table::advance(status_table::Stage::kNoMoreCalls); });
  m.def("all_ranks_exit_cleanly", &shutdown::all_ranks_exit_cleanly, without_gil);
  m.def("poll_remote_status", &remote_status::poll, without_gil);
  m.def("keep_threads_out_of_mpi", &shutdown::keep_threads_out_of_mpi, without_gil);
  m.def("wait_at_exit_barrier", &shutdown::wait_at_exit_barrier, without_gil);
  m.def("abandon_requests", &requests::abandon, without_gil);
}

}  // namespace mpijax::bindings
