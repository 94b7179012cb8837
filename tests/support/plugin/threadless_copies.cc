// Loaded ahead of Paddle, in a library of its own. Paddle wraps a stream for each copy to or from a plug-in device, and
// starts a thread for that stream's callbacks. The thread takes ten times as long as a small operator that falls back
// to the CPU, and testdev has no callbacks. So this constructor, which takes the place of Paddle's, starts none.
#include "paddle/phi/backends/callback_manager.h"

phi::CallbackManager::CallbackManager(stream::Stream* stream) : stream_(stream) {}
