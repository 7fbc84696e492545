// What the test doubles share. None of this ships.
#pragma once

#include <functional>

namespace fake {

// Device addresses are mapped without access, so the host crashes on touching one. The bytes live
// in a shadow. Any other pointer is given back as it is.
void* shadow(const void* pointer);
bool on_device(const void* pointer);

// Work on the stream runs only when the host waits for it.
void enqueue(std::function<void()> work);
bool stream_is_idle();

[[noreturn]] void fail(const char* why);

}  // namespace fake
