#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/settings.h"
#include "handlers/targets.h"
#include "runtime/registry.h"
#include "runtime/requests.h"
#include "runtime/watchdog.h"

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
      .def_rw("timeout", &Settings::timeout)
      .def_rw("warn_after", &Settings::warn_after)
      .def_rw("log", &Settings::log)
      .def_rw("count_limit", &Settings::count_limit)
      .def_rw("gpu_transport", &Settings::gpu_transport)
      .def_rw("staging_bytes", &Settings::staging_bytes)
      .def_rw("nccl_library", &Settings::nccl_library)
      .def_rw("node", &Settings::node)
      .def_rw("crowded", &Settings::crowded);
  m.def("settings", [] { return &settings; }, nb::rv_policy::reference);

  m.def("bind_mpi", &mpi::bind, "library"_a, "constants"_a);
  m.def("set_eager_site", &set_eager_site, "site"_a);
  m.def("failures", &failures);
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

  m.def(
      "add_communicator",
      [](std::int64_t handle, int rank, std::vector<int> world_ranks, std::vector<int> nodes,
         std::int64_t layout) {
        return registry::add(mpi::handle(handle),
                             {rank, std::move(world_ranks), std::move(nodes), layout});
      },
      "handle"_a, "rank"_a, "world_ranks"_a, "nodes"_a, "layout"_a);
  m.def(
      "meet",
      [](std::int64_t id, std::string_view what, std::string_view site) {
        registry::find(id)->meet({what, site, std::hash<std::string_view>{}(what)});
      },
      "id"_a, "what"_a, "site"_a, without_gil);
  m.def(
      "forget_routes",
      [] {
        for (const auto& comm : registry::all()) comm->forget_route();
      },
      without_gil);

  m.def(
      "open_presence",
      [](std::int64_t handle, int rank, std::vector<int> world_ranks) {
        const Group node{mpi::handle(handle), rank, static_cast<int>(world_ranks.size())};
        presence::open(node, std::move(world_ranks));
      },
      "handle"_a, "rank"_a, "world_ranks"_a, without_gil);
  m.def("leave", &presence::leave);
  m.def("start_watchdog", &watchdog::start, "world_rank"_a, "watch_ctrl_c"_a);
  m.def(
      "watch",
      [](std::string_view what, std::string_view site, nb::typed<nb::callable, void()> blocking) {
        const journal::Activity activity(journal::kNoCommunicator, {what, site, 0});
        blocking();
      },
      "what"_a, "site"_a, "blocking"_a);
  m.def("abort_job", &watchdog::abort_job, "status"_a, without_gil);
  m.def("abort_job_after", &watchdog::abort_job_after, "seconds"_a, "status"_a);

  m.def(
      "outstanding_requests",
      [](std::int64_t id) { return requests::outstanding(*registry::find(id)); }, "id"_a);
  m.def("abandon_requests", &requests::abandon, without_gil);
  m.def("user_tags", &mpi::user_tags);

  m.def("has_cuda_driver", &gpu::has_driver);
  m.def("gpu_count", &gpu::device_count);
  m.def("has_nccl", &gpu::has_nccl);
  m.def("mpi_is_cuda_aware", &mpi::is_cuda_aware);
  m.def(
      "check_gpu_routes",
      [] {
        for (const auto& comm : registry::all()) comm->check_gpu_routes();
      },
      without_gil);
  m.def(
      "forget_gpu_routes",
      [] {
        for (const auto& comm : registry::all()) comm->forget_gpu_routes();
      },
      without_gil);

  m.def("remove_communicator", &registry::remove, "id"_a, without_gil);
  m.def(
      "route", [](std::int64_t id) { return registry::find(id)->route().name(); }, "id"_a,
      without_gil);
}
