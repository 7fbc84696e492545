// The entry point of the Python extension.
#include "bindings/bindings.h"

NB_MODULE(_native, m) {
  using namespace mpijax::bindings;
  add_calls(m);
  add_communicators(m);
  add_watchdog(m);
  add_shutdown(m);
  add_xla_bridge(m);
  add_gpu(m);
  add_blas(m);
}
