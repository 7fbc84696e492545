// The Python extension mpijax._native. This folder only converts arguments; the header that
// declares each function describes it. mpijax/_native.pyi is generated from these bindings.
//
// An `id` is a communicator's key in the registry, and a `handle` is an MPI_Comm as an integer.
// Functions that wait for other ranks release the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace mpijax::bindings {

namespace nb = nanobind;
using namespace nb::literals;

inline const auto without_gil = nb::call_guard<nb::gil_scoped_release>();

void add_calls(nb::module_& m);
void add_communicators(nb::module_& m);
void add_watchdog(nb::module_& m);
void add_shutdown(nb::module_& m);
void add_xla_bridge(nb::module_& m);
void add_gpu(nb::module_& m);
void add_blas(nb::module_& m);

}  // namespace mpijax::bindings
