// "testdev": a Paddle plug-in device made of host memory, with a capacity that tests can set. See ../device.py.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "paddle/phi/backends/device_ext.h"

#ifdef PADDLE_3
#include "paddle/phi/backends/device_base.h"
#endif

namespace {

constexpr size_t kAlignment = 512;

class Memory {
 public:
  Memory() {
    if (const char* bytes = std::getenv("TESTDEV_CAPACITY")) capacity_ = std::strtoull(bytes, nullptr, 10);
  }

  void* Take(size_t size) {
    std::lock_guard<std::mutex> lock(mutex_);
    void* block = nullptr;
    if (taken_ + size > capacity_ || posix_memalign(&block, kAlignment, size) != 0) return nullptr;
    taken_ += size;
    most_taken_ = std::max(most_taken_, taken_);
    return block;
  }

  void GiveBack(void* block, size_t size) {
    std::lock_guard<std::mutex> lock(mutex_);
    std::free(block);
    taken_ -= size;
  }

  void Resize(size_t capacity) {
    std::lock_guard<std::mutex> lock(mutex_);
    capacity_ = capacity;
  }

  void Report(size_t* total, size_t* free) {
    std::lock_guard<std::mutex> lock(mutex_);
    *total = capacity_;
    *free = capacity_ - std::min(taken_, capacity_);
  }

  size_t MostTaken() {
    std::lock_guard<std::mutex> lock(mutex_);
    return most_taken_;
  }

 private:
  std::mutex mutex_;
  size_t capacity_ = size_t{1} << 30;
  size_t taken_ = 0;
  size_t most_taken_ = 0;
} memory;

// All work is done on the spot, so streams and events have nothing to wait for.
template <class... Arguments>
void Ignore(C_Status (*&slot)(Arguments...)) {
  slot = [](Arguments...) { return C_SUCCESS; };
}

template <class... Slots>
void IgnoreAll(Slots&... slots) {
  (Ignore(slots), ...);
}

template <class Handle>
C_Status CreateHandle(C_Device, Handle* handle) {
  static char anything;
  *handle = reinterpret_cast<Handle>(&anything);
  return C_SUCCESS;
}

template <size_t kValue, class... Leading>
C_Status Answer(Leading..., size_t* answer) {
  *answer = kValue;
  return C_SUCCESS;
}

C_Status Copy(C_Device, void* target, const void* source, size_t size) {
  std::memmove(target, source, size);
  return C_SUCCESS;
}

C_Status CopyOnStream(C_Device device, C_Stream, void* target, const void* source, size_t size) {
  return Copy(device, target, source, size);
}

void DescribeDevice(C_DeviceInterface& table) {
  table.get_device_count = Answer<1>;
  table.get_device_list = Answer<0>;
  table.device_min_chunk_size = Answer<kAlignment, C_Device>;
  table.get_device = [](C_Device current) {
    current->id = 0;
    return C_SUCCESS;
  };
  table.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    memory.Report(total, free);
    return C_SUCCESS;
  };
#ifdef PADDLE_3
  table.get_device_properties = [](C_Device, void* answer) {
    auto* properties = static_cast<phi::DeviceProp*>(answer);
    size_t free;
    properties->name = "Test device";
    memory.Report(&properties->totalGlobalMem, &free);
    return C_SUCCESS;
  };
#endif
}

void ProvideMemory(C_DeviceInterface& table) {
  // A full device must answer "success, no block". Only then does Paddle free its cache, retry, and at last raise
  // MemoryError as on a GPU.
  table.device_memory_allocate = [](C_Device, void** block, size_t size) {
    *block = memory.Take(size);
    return C_SUCCESS;
  };
  table.device_memory_deallocate = [](C_Device, void* block, size_t size) {
    memory.GiveBack(block, size);
    return C_SUCCESS;
  };
  table.host_memory_allocate = [](C_Device, void** block, size_t size) {
    return posix_memalign(block, kAlignment, size) == 0 ? C_SUCCESS : C_FAILED;
  };
  table.host_memory_deallocate = [](C_Device, void* block, size_t) {
    std::free(block);
    return C_SUCCESS;
  };
  for (auto* slot : {&table.memory_copy_h2d, &table.memory_copy_d2h, &table.memory_copy_d2d}) *slot = Copy;
  for (auto* slot : {&table.async_memory_copy_h2d, &table.async_memory_copy_d2h, &table.async_memory_copy_d2d}) {
    *slot = CopyOnStream;
  }
}

void ProvideStreams(C_DeviceInterface& table) {
  table.create_stream = CreateHandle<C_Stream>;
  table.create_event = CreateHandle<C_Event>;
  IgnoreAll(table.synchronize_stream, table.stream_wait_event, table.destroy_stream);
  IgnoreAll(table.record_event, table.query_event, table.synchronize_event, table.destroy_event);
}

}  // namespace

void add_collectives(C_DeviceInterface& table);
void add_kernels();

extern "C" void SetCapacity(size_t bytes) { memory.Resize(bytes); }
extern "C" size_t MostTaken() { return memory.MostTaken(); }

extern "C" void InitPlugin(CustomRuntimeParams* runtime) {
  static char name[] = "testdev", model[] = "host";
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(runtime);
  runtime->device_type = name;
  runtime->sub_device_type = model;

  C_DeviceInterface& table = *runtime->interface;
  table = {};
  table.size = sizeof(table);
  IgnoreAll(table.initialize, table.init_device, table.set_device, table.synchronize_device);
  IgnoreAll(table.deinit_device, table.finalize);
  DescribeDevice(table);
  ProvideMemory(table);
  ProvideStreams(table);
#ifdef PADDLE_3
  add_collectives(table);
  add_kernels();
#endif
}
