// The Python bindings that connect the kernels to SciPy's BLAS and LAPACK.
#include "bindings/bindings.h"
#include "blas/routines.h"
#include "handlers/targets.h"

namespace mpijax::bindings {

void add_blas(nb::module_& m) {
  m.def(
      "bind_blas",
      [](const std::map<std::string, nb::capsule>& routines) {
        blas::bind([&](const std::string& name) { return routines.at(name).data(); });
      },
      "routines"_a);
  m.def("blas_operations", &blas::operations);
  m.def("local_gram_target", [] { return nb::capsule(local_gram_target()); });
}

}  // namespace mpijax::bindings
