// The Python extension mpijax._native. This file only converts arguments; the header that declares
// each function describes it. mpijax/_native.pyi is generated from these bindings.
//
// An `id` is a communicator's key in the registry, and a `handle` is an MPI_Comm as an integer.
// Functions that wait for other ranks release the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/settings.h"
#include "handlers/checks.h"
#include "handlers/targets.h"
#include "health/remote_status.h"
#include "health/shutdown.h"
#include "runtime/bytes.h"
#include "runtime/registry.h"
#include "runtime/requests.h"
#include "runtime/watchdog.h"
#include "xla_bridge/backend.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace mpijax;

NB_MODULE(_native, m) {
  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();

  nb::class_<Settings>(m, "Settings")
      .def_rw("shm", &Settings::shm)
      .def_rw("shm_dir", &Settings::shm_dir)
      .def_rw("two_level", &Settings::two_level)
      .def_rw("check", &Settings::check)
      .def_rw("strict", &Settings::strict)
      .def_rw("timeout", &Settings::timeout)
      .def_rw("warn_after", &Settings::warn_after)
      .def_rw("exit_grace", &Settings::exit_grace)
      .def_rw("world_rank", &Settings::world_rank)
      .def_rw("log", &Settings::log)
      .def_rw("count_limit", &Settings::count_limit)
      .def_rw("gpu_transport", &Settings::gpu_transport)
      .def_rw("staging_bytes", &Settings::staging_bytes)
      .def_rw("nccl_library", &Settings::nccl_library)
      .def_rw("node", &Settings::node)
      .def_rw("oversubscribed", &Settings::oversubscribed);
  m.def("settings", [] { return &settings; }, nb::rv_policy::reference);

  // Start-up, and the custom calls.
  m.def("bind_mpi", &mpi::bind, "library"_a, "constants"_a);
  m.def("set_eager_site", &set_eager_site, "site"_a, "function"_a);
  m.def("take_has_run_here", &take_has_run_here);
  m.def("failures", &failures);
  m.def("has_failed_call", &has_failed_call);
  m.def("take_failed_call", &take_failed_call);
  m.def("ffi_version", &ffi_version);
  m.def("instruction_set", &instruction_set);
  m.def("operator_names", [] {
    return std::vector<std::string>(std::begin(kOperatorNames), std::end(kOperatorNames));
  });
  m.def(
      "targets",
      [](bool cuda) {
        std::map<std::string, nb::capsule> capsules;
        for (const auto& [name, handler] : targets(cuda))
          capsules.emplace(name, nb::capsule(handler));
        return capsules;
      },
      "cuda"_a);

  // Communicators, and the collectives that Python runs without XLA.
  m.def(
      "add_communicator",
      [](std::int64_t handle, int rank, std::vector<int> world_ranks, std::vector<int> nodes,
         std::int64_t layout, std::int64_t identity) {
        return registry::add(mpi::handle(handle),
                             {rank, std::move(world_ranks), std::move(nodes), layout, identity});
      },
      "handle"_a, "rank"_a, "world_ranks"_a, "nodes"_a, "layout"_a, "identity"_a);
  m.def("name_communicator", &set_communicator_name, "id"_a, "name"_a);
  m.def(
      "checked_barrier",
      [](std::int64_t id, std::string_view what, std::string_view site) {
        registry::find(id)->checked_barrier(
            Call{what, site, std::hash<std::string_view>{}(what)}.compared());
      },
      "id"_a, "what"_a, "site"_a, without_gil);
  m.def(
      "gather_bytes",
      [](std::int64_t id, std::string_view what, std::string_view site, std::string_view function,
         nb::bytes own, nb::bytearray joined, std::vector<std::size_t> counts, int root) {
        const Span from{static_cast<std::byte*>(const_cast<void*>(own.data())), own.size()};
        const Span to{static_cast<std::byte*>(joined.data()), joined.size()};
        const Call call{what, site, std::hash<std::string_view>{}(what), function};
        const nb::gil_scoped_release released;
        gather_bytes(*registry::find(id), call.compared(), from, to, counts, root);
      },
      "id"_a, "what"_a, "site"_a, "function"_a, "own"_a, "joined"_a, "counts"_a, "root"_a);
  m.def(
      "forget_routes",
      [] {
        for (const auto& comm : registry::all()) comm->forget_route();
      },
      without_gil);

  // Skipped calls, and recovery from them.
  m.def(
      "report_skipped_calls",
      [](std::int64_t id, std::uint32_t lost, bool loses_messages) {
        if (const auto comm = registry::try_find(id)) comm->desync.skip_calls(lost, loses_messages);
      },
      "id"_a, "lost"_a, "loses_messages"_a);
  m.def(
      "needs_recovery", [](std::int64_t id) { return registry::find(id)->desync.needs_recovery(); },
      "id"_a);
  m.def(
      "set_recovering",
      [](std::int64_t id, bool is_recovering) {
        registry::find(id)->desync.set_recovering(is_recovering);
      },
      "id"_a, "is_recovering"_a);
  m.def(
      "wait_until_all_recover",
      [](std::int64_t id, std::string_view site) {
        const journal::Activity activity(id, {"recover()", site, 0});
        registry::find(id)->desync.wait_until_all_recover();
      },
      "id"_a, "site"_a, without_gil);
  m.def("drop_requests", [](std::int64_t id) { requests::drop(*registry::find(id)); }, "id"_a);
  m.def(
      "restart",
      [](std::int64_t id, std::int64_t fresh) { registry::find(id)->restart(mpi::handle(fresh)); },
      "id"_a, "fresh"_a, without_gil);
  m.def("clear_error_stage", &status_table::clear_error_stage);

  // The status of other ranks, and the watchdog.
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
  m.def("hook_ctrl_c", &watchdog::hook_ctrl_c);
  m.def("set_interrupted", &watchdog::set_interrupted, "interrupted"_a);
  m.def(
      "watch",
      [](std::string_view what, std::string_view site, nb::typed<nb::callable, void()> blocking) {
        const journal::Activity activity(journal::kNoCommunicator, {what, site, 0});
        blocking();
      },
      "what"_a, "site"_a, "blocking"_a);

  // Shutdown.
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
  m.def("wait_at_exit_barrier", &shutdown::wait_at_exit_barrier, without_gil);

  // Nonblocking requests and tags.
  m.def(
      "outstanding_requests",
      [](std::int64_t id) { return requests::outstanding(*registry::find(id)); }, "id"_a);
  m.def("abandon_requests", &requests::abandon, without_gil);
  m.def("user_tags", &mpi::user_tags);

  // The profiler.
  nb::class_<profile::Counters>(m, "Counters")
      .def_ro("site", &profile::Counters::site)
      .def_ro("function", &profile::Counters::function)
      .def_ro("calls", &profile::Counters::calls)
      .def_ro("bytes", &profile::Counters::bytes)
      .def_ro("moving", &profile::Counters::moving)
      .def_ro("waiting", &profile::Counters::waiting)
      .def_ro("last", &profile::Counters::last);
  m.def("set_profile_scopes", &profile::set_scopes, "scopes"_a);
  m.def("profile_counters", &profile::counters);

  // XLA's own collectives, for sharded programs.
  m.def(
      "open_xla_bridge",
      [](std::int64_t id) { return reinterpret_cast<std::uintptr_t>(xla_bridge::open(id)); },
      "id"_a, without_gil);
  m.def("xla_bridge_is_started", &xla_bridge::is_started);
  m.def("announce_clique", &xla_bridge::announce, "members"_a);

  // GPUs.
  m.def("has_cuda_driver", &gpu::has_driver);
  m.def("gpu_count", &gpu::device_count);
  m.def("has_nccl", &gpu::has_nccl);
  m.def("mpi_may_be_cuda_aware", &mpi::may_be_cuda_aware);
  m.def("keep_nccl", &gpu::keep_nccl, without_gil);
  m.def("take_gpu_failure", [] {
    // Both errors are cleared. A failure of NCCL takes precedence over a failed check.
    const auto failed_check = checks::take_deferred_error(), failure = gpu::take_nccl_failure();
    return failure ? failure : failed_check;
  });

  // Freeing a communicator, and the name of its transport.
  m.def("remove_communicator", &registry::remove, "id"_a, without_gil);
  m.def("route", [](std::int64_t id) { return registry::find(id)->route_name(); }, "id"_a);
}
