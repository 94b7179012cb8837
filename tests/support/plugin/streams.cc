// Streams, events and copies for testdev, the trap that poisons it, and the count of calls that block the host.
#include "streams.h"

#include <signal.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

using Clock = std::chrono::steady_clock;

struct C_Stream_st {
  std::deque<Work> queue;  // Work stays in front until it is done.
};

// One recording of an event. Whoever waits for it is not affected by a later one.
struct Recording {
  std::atomic<bool> is_reached{false};
  Clock::time_point time;
};

struct C_Event_st {
  std::shared_ptr<Recording> last;
};

namespace {

struct Unfilled {
  C_Stream stream;
  const char *begin, *end;
};

// Never destroyed, because a stream may still wait for a peer when the process exits.
auto& mutex = *new std::mutex;
auto& progress = *new std::condition_variable;
auto& streams = *new std::vector<C_Stream>;
auto& unfilled = *new std::list<Unfilled>;

std::atomic<bool> asynchronous{std::getenv("TESTDEV_ASYNCHRONOUS") != nullptr};
std::atomic<bool> poisoned{false};
std::atomic<size_t> blocking_copies{0};
std::atomic<size_t> synchronizations{0};
thread_local bool in_kernel = false;

int open_groups = 0;
std::vector<std::pair<C_Stream, Work>> after_group;

template <class Condition>
void WaitUntil(Condition condition) {
  std::unique_lock<std::mutex> lock(mutex);
  progress.wait(lock, condition);
}

// A stream has a thread only while it has work, so an idle device survives a fork.
void Serve(C_Stream stream) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::unique_lock<std::mutex> lock(mutex);
  while (!stream->queue.empty()) {
    Work work = std::move(stream->queue.front());
    lock.unlock();
    work();
    lock.lock();
    stream->queue.pop_front();
    progress.notify_all();
  }
}

bool IsIdle(C_Stream stream) {
  std::lock_guard<std::mutex> lock(mutex);
  return stream->queue.empty();
}

// For work that takes no time, which an idle stream does at once.
C_Status LaunchBrief(C_Stream stream, Work work) {
  if (stream && !IsIdle(stream)) return Launch(stream, std::move(work));
  if (!poisoned) work();
  return Health();
}

C_Status Synchronize(C_Stream stream) {
  if (!in_kernel) ++synchronizations;
  Drain(stream);
  return Health();
}

C_Status Record(C_Device, C_Stream stream, C_Event event) {
  if (poisoned) return C_FAILED;
  auto recording = std::make_shared<Recording>();
  event->last = recording;
  Work reach = [recording] {
    recording->time = Clock::now();
    recording->is_reached = true;
  };
  auto on_this_stream = [stream](const auto& held) { return held.first == stream; };
  if (asynchronous && std::any_of(after_group.begin(), after_group.end(), on_this_stream)) {
    return LaunchReceive(stream, reach);  // It marks the end of a receive that has been put off.
  }
  return LaunchBrief(stream, reach);
}

bool IsReached(const std::shared_ptr<Recording>& recording) { return !recording || recording->is_reached; }

void WaitFor(const std::shared_ptr<Recording>& recording) {
  WaitUntil([&] { return IsReached(recording); });
}

// Paddle waits for the current stream before it calls this.
C_Status BlockingCopy(C_Device, void* target, const void* source, size_t size) {
  ++blocking_copies;
  if (!poisoned) std::memmove(target, source, size);
  return Health();
}

// To the host too, as to pinned memory on CUDA: the target must stay until the copy is done.
C_Status CopyOnStream(C_Device, C_Stream stream, void* target, const void* source, size_t size) {
  return LaunchBrief(stream, [=] { std::memmove(target, source, size); });
}

C_Stream StreamFilling(const void* address) {
  std::lock_guard<std::mutex> lock(mutex);
  for (const Unfilled& buffer : unfilled)
    if (buffer.begin <= address && address < buffer.end) return buffer.stream;
  return nullptr;
}

C_Status BlockingCopyWithinDevice(C_Device device, void* target, const void* source, size_t size) {
  if (C_Stream stream = StreamFilling(source)) return CopyOnStream(device, stream, target, source, size);
  return BlockingCopy(device, target, source, size);
}

// As on CUDA, the source is staged, and the caller may free it at once.
C_Status CopyFromHost(C_Device device, C_Stream stream, void* target, const void* source, size_t size) {
  if (IsIdle(stream)) return CopyOnStream(device, stream, target, source, size);
  const char* bytes = static_cast<const char*>(source);
  return Launch(stream, [target, staged = std::vector<char>(bytes, bytes + size)] {
    std::memcpy(target, staged.data(), staged.size());
  });
}

void ProvideEvents(C_DeviceInterface& table) {
  table.create_event = [](C_Device, C_Event* event) {
    *event = new C_Event_st;
    return Health();
  };
  // Paddle ignores what CUDA answers to this, so it does not fail.
  table.destroy_event = [](C_Device, C_Event event) {
    delete event;
    return C_SUCCESS;
  };
  table.record_event = Record;
  table.query_event = [](C_Device, C_Event event) { return IsReached(event->last) ? Health() : C_FAILED; };
  table.synchronize_event = [](C_Device, C_Event event) {
    ++synchronizations;
    WaitFor(event->last);
    return Health();
  };
  table.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    if (IsReached(event->last)) return Health();
    return Launch(stream, [recording = event->last] { WaitFor(recording); });
  };
}

}  // namespace

bool IsAsynchronous() { return asynchronous; }
bool IsPoisoned() { return poisoned; }

KernelScope::KernelScope() { in_kernel = true; }
KernelScope::~KernelScope() { in_kernel = false; }

C_Status Launch(C_Stream stream, Work work) {
  if (poisoned) return C_FAILED;
  if (!asynchronous || !stream) {
    work();
    return C_SUCCESS;
  }
  std::lock_guard<std::mutex> lock(mutex);
  stream->queue.push_back(std::move(work));
  if (stream->queue.size() == 1) std::thread(Serve, stream).detach();
  return C_SUCCESS;
}

C_Status LaunchReceive(C_Stream stream, Work work) {
  if (open_groups == 0) return Launch(stream, std::move(work));
  after_group.emplace_back(stream, std::move(work));
  return Health();
}

Work Filling(C_Stream stream, const void* buffer, size_t size, Work work) {
  std::lock_guard<std::mutex> lock(mutex);
  const char* begin = static_cast<const char*>(buffer);
  auto entry = unfilled.insert(unfilled.end(), {stream, begin, begin + size});
  return [entry, work] {
    work();
    std::lock_guard<std::mutex> lock(mutex);
    unfilled.erase(entry);
  };
}

void Drain(C_Stream stream) {
  auto is_idle = [](C_Stream one) { return one->queue.empty(); };
  WaitUntil([&] { return stream ? is_idle(stream) : std::all_of(streams.begin(), streams.end(), is_idle); });
}

void ProvideStreams(C_DeviceInterface& table) {
  table.create_stream = [](C_Device, C_Stream* stream) {
    std::lock_guard<std::mutex> lock(mutex);
    *stream = streams.emplace_back(new C_Stream_st);
    return Health();
  };
  table.destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
  table.query_stream = [](C_Device, C_Stream stream) { return IsIdle(stream) ? Health() : C_FAILED; };
  table.synchronize_stream = [](C_Device, C_Stream stream) { return Synchronize(stream); };
  table.synchronize_device = [](C_Device) { return Synchronize(nullptr); };
  table.memory_copy_h2d = table.memory_copy_d2h = BlockingCopy;
  table.memory_copy_d2d = BlockingCopyWithinDevice;
  table.async_memory_copy_h2d = CopyFromHost;
  table.async_memory_copy_d2h = table.async_memory_copy_d2d = CopyOnStream;
  ProvideEvents(table);
}

extern "C" C_Status GroupStart() {
  ++open_groups;
  return C_SUCCESS;
}

extern "C" C_Status GroupEnd() {
  if (--open_groups == 0) {
    for (auto& [stream, work] : after_group) Launch(stream, std::move(work));
    after_group.clear();
  }
  return Health();
}

extern "C" void MakeAsynchronous() { asynchronous = true; }
extern "C" void Trap() { poisoned = true; }
extern "C" size_t BlockingCopies() { return blocking_copies; }
extern "C" size_t Synchronizations() { return synchronizations; }

extern "C" void KeepBusy(C_Stream stream, double seconds) {
  Launch(stream, [seconds] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
}

extern "C" double MillisecondsBetween(C_Event start, C_Event end) {
  if (!start->last || !end->last || !start->last->is_reached || !end->last->is_reached) return -1;
  return std::chrono::duration<double, std::milli>(end->last->time - start->last->time).count();
}
