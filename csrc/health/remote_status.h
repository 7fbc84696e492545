// Asks ranks on other nodes for what status_table.h knows on this one. Only a rank that is kept
// waiting asks. A thread carries the questions and the answers, so it needs MPI_THREAD_MULTIPLE.
#pragma once

#include <optional>

#include "base/group.h"
#include "health/status_table.h"

namespace mpijax::remote_status {

// On all ranks or on none. Tags 0 and 1 of `world` must be left to it.
void open(mpi::Handle world);
bool is_open();

// Neither of these calls MPI or waits. An answer counts only during the call that asked for it.
void ask(int world_rank, status_table::Question question);
std::optional<status_table::Report> answer_of(int world_rank, status_table::Question question);

// Asks no more, and says whether all answers are in. Once that holds on all ranks, no message is
// left, and they may close.
bool stop_asking();
void close();

}  // namespace mpijax::remote_status
