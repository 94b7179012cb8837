// How work is ordered on testdev. It is done on the spot, unless a test has made the device asynchronous.
#pragma once

#include <cstdint>  // Paddle 2's header needs it.
#include <functional>

#include "paddle/phi/backends/device_ext.h"

using Work = std::function<void()>;

bool IsAsynchronous();
bool IsPoisoned();

// The answer of any call that needs a working device.
inline C_Status Health() { return IsPoisoned() ? C_FAILED : C_SUCCESS; }

// Queues `work` behind what the stream already has.
C_Status Launch(C_Stream stream, Work work);

// The same, but inside a group only once the group ends: two ranks that swap must both send before either waits.
C_Status LaunchReceive(C_Stream stream, Work work);

// Marks `work` as filling a buffer that Paddle may split into a list straight away. It does that on the same stream on
// CUDA, but with blocking copies on a plug-in, so until the work is done such copies are queued behind it.
Work Filling(C_Stream stream, const void* buffer, size_t size, Work work);

// Blocks until the stream is idle, or with a null stream, all of them.
void Drain(C_Stream stream);

// While this lives, the thread's waits are a kernel's. They are not counted, since a GPU would not make them.
struct KernelScope {
  KernelScope();
  ~KernelScope();
};

void ProvideStreams(C_DeviceInterface& table);
