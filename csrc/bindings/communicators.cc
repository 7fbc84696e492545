// The Python bindings for communicators, their requests and their recovery.
#include "bindings/bindings.h"
#include "runtime/bytes.h"
#include "runtime/registry.h"
#include "runtime/requests.h"

namespace mpijax::bindings {

void add_communicators(nb::module_& m) {
  // Communicators, and the collectives that Python runs without XLA.
  m.def(
      "add_communicator",
      [](std::int64_t handle, int rank, std::vector<int> world_ranks, std::vector<int> nodes,
         std::int64_t layout, std::int64_t identity, bool is_borrowed) {
        return registry::add(mpi::handle(handle), {rank, std::move(world_ranks), std::move(nodes),
                                                   layout, identity, is_borrowed});
      },
      "handle"_a, "rank"_a, "world_ranks"_a, "nodes"_a, "layout"_a, "identity"_a, "is_borrowed"_a);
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
  m.def("routes_balance", [] {
    std::uint64_t balance = 0;
    for (const auto& comm : registry::all()) balance += comm->route_balance();
    return balance;
  });
  m.def(
      "forget_routes",
      [](std::uint64_t total_balance) {
        for (const auto& comm : registry::all())
          comm->forget_route(total_balance % mpi::Traffic::kModulus != 0);
      },
      "total_balance"_a, without_gil);
  m.def("communicator_advice", [] { return std::string(mpi::kCommunicatorAdvice); });

  // Freeing a communicator, and the name of its transport.
  m.def("remove_communicator", &registry::remove, "id"_a, without_gil);
  m.def("route", [](std::int64_t id) { return registry::find(id)->route_name(); }, "id"_a);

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
      "is_provisional", [](std::int64_t id) { return registry::find(id)->desync.is_provisional(); },
      "id"_a);
  m.def("identity", [](std::int64_t id) { return registry::find(id)->desync.identity(); }, "id"_a);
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
      [](std::int64_t id, std::int64_t fresh) {
        return registry::find(id)->restart(mpi::handle(fresh));
      },
      "id"_a, "fresh"_a, without_gil);
  m.def("clear_error_stage", &status_table::clear_error_stage);

  // Nonblocking requests and tags.
  m.def(
      "outstanding_requests",
      [](std::int64_t id) { return requests::outstanding(*registry::find(id)); }, "id"_a);
  m.def("user_tags", &mpi::user_tags);
}

}  // namespace mpijax::bindings
