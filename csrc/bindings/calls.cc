// The Python bindings for the settings, the custom calls and the profiler.
#include "base/settings.h"
#include "bindings/bindings.h"
#include "handlers/targets.h"
#include "journal/profile.h"
#include "mpi/api.h"
#include "platform/system.h"
#include "reduce/kernel.h"

namespace mpijax::bindings {
namespace {

std::map<std::string, nb::capsule> as_capsules(const std::map<std::string, void*>& handlers) {
  std::map<std::string, nb::capsule> capsules;
  for (const auto& [name, handler] : handlers) capsules.emplace(name, nb::capsule(handler));
  return capsules;
}

}  // namespace

void add_calls(nb::module_& m) {
  nb::class_<Settings> fields(m, "Settings");
  const auto def_atomic = [&]<class T>(const char* name, std::atomic<T> Settings::* field) {
    fields.def_prop_rw(
        name, [field](const Settings& s) { return (s.*field).load(); },
        [field](Settings& s, T value) { s.*field = value; });
  };
  def_atomic("timeout", &Settings::timeout);
  def_atomic("warn_after", &Settings::warn_after);
  def_atomic("exit_grace", &Settings::exit_grace);
  def_atomic("world_rank", &Settings::world_rank);
  fields.def_rw("shm", &Settings::shm)
      .def_rw("shm_dir", &Settings::shm_dir)
      .def_rw("two_level", &Settings::two_level)
      .def_rw("check", &Settings::check)
      .def_rw("strict", &Settings::strict)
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
  m.def("uses_linux_interfaces", &platform::uses_linux_interfaces);
  m.def("operator_names", [] {
    return std::vector<std::string>(std::begin(kOperatorNames), std::end(kOperatorNames));
  });
  m.def("targets", [](bool cuda) { return as_capsules(targets(cuda)); }, "cuda"_a);
  m.def("sorting_targets", [] { return as_capsules(sorting_targets()); });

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
}

}  // namespace mpijax::bindings
