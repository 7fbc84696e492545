// Counts the cache lines that a thread really reads, by wrapping ThreadSanitizer's own hooks.
#pragma once

#include <cstddef>

// From now on this thread's reads within `memory` are counted, by distinct cache lines.
void watch_reads(const std::byte* memory, std::size_t bytes);

// The most lines that it read in one step since the last call. A step runs from one of its own
// 64-bit atomic stores to the next, so it has the data of one meeting and the flags of one.
std::size_t take_most_lines();
