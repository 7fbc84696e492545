// What each FFI target does with its frame.
#pragma once

#include "handlers/frame.h"

namespace mpijax::operations {

void barrier(const Frame& frame);
void allreduce(const Frame& frame);
void reduce(const Frame& frame);
void bcast(const Frame& frame);

}  // namespace mpijax::operations
