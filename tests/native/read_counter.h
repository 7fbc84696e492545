// Counts the cache lines that a thread reads, by wrapping the hooks that ThreadSanitizer inserts
// for memory accesses.
#pragma once

#include <cstddef>

// Starts counting the distinct cache lines that this thread reads within `memory`.
void watch_reads(const std::byte* memory, std::size_t bytes);

// Returns the largest number of cache lines that this thread has read in one step, and resets that
// maximum. A step is measured from one 64-bit atomic store of this thread to the next, so it covers
// the flags and the data of one synchronisation.
std::size_t take_most_lines();
