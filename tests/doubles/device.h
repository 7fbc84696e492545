// The fake GPU that the test doubles share. driver.cc implements it.
#pragma once

#include <atomic>
#include <functional>

namespace fake {

// Returns the shadow of a device pointer, and any other pointer unchanged. Device addresses are
// mapped without access rights, so host code that touches them crashes. The shadow is a second,
// accessible mapping of the same bytes.
void* shadow(const void* pointer);
bool on_device(const void* pointer);

// Appends work to the fake stream. The stream runs only while the host waits for it, and retries
// each item until the item returns true.
void enqueue(std::function<bool()> work);
// Returns whether all queued work has run. Any thread may call this function.
bool stream_is_idle();

// Returns a named setting or counter, which tests read and write from Python. Each starts at zero.
std::atomic<long>& knob(const char* name);

// Prints the reason and aborts the process, for a misuse that real hardware might not report.
[[noreturn]] void fail(const char* why);

}  // namespace fake
