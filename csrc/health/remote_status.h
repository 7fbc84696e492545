// Fetches the status of ranks on other nodes, which status_table.h provides only for local ranks.
//
// A rank sends a query only while it is kept waiting. A background thread on each rank sends the
// queries and replies to them over MPI, so this module needs MPI_THREAD_MULTIPLE.
#pragma once

#include <optional>

#include "base/group.h"
#include "health/status_table.h"

namespace mpijax::remote_status {

// Starts the background thread, which calls poll() every 20 ms until its mpi::BackgroundAccess is
// revoked. Either all ranks or none must call this function. Nothing else may use tags 0 and 1 of
// `world`.
void open(mpi::Handle world);
bool is_open();

// Sends the queued queries, replies to incoming queries, and stores incoming replies. A rank that
// waits for other ranks at exit must call this function, because the thread may have ended.
void poll();

// Queues a query for a rank on another node. Does not call MPI and does not wait.
void ask(int world_rank, status_table::Query query);
// Returns the rank's reply, if it has arrived and was requested during the call in progress. Does
// not call MPI and does not wait.
std::optional<status_table::Report> reply_from(int world_rank, status_table::Query query);

// Stops sending queries, and returns whether all replies have arrived. Once this function has
// returned true on all ranks, no message is in flight, and the ranks may call close().
bool stop_asking();
// Waits until this rank's sends have finished. The background thread must have been stopped.
void close();

}  // namespace mpijax::remote_status
