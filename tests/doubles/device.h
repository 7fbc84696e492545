// What the test doubles share. None of this ships.
#pragma once

#include <atomic>
#include <functional>

namespace fake {

// Device addresses are mapped without access, so the host crashes on touching one. The bytes live
// in a shadow. Any other pointer is given back as it is.
void* shadow(const void* pointer);
bool on_device(const void* pointer);

// Work on the stream runs only while the host waits for it, and is tried until it gives true.
void enqueue(std::function<bool()> work);
bool stream_is_idle();

// The tests' settings and counters.
std::atomic<long>& knob(const char* name);

[[noreturn]] void fail(const char* why);

}  // namespace fake
