// "testdev": a Paddle plug-in device made of host memory, with a capacity that tests can set. See ../device.py.
#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "streams.h"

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

template <class... Arguments>
void Ignore(C_Status (*&slot)(Arguments...)) {
  slot = [](Arguments...) { return C_SUCCESS; };
}

template <class... Slots>
void IgnoreAll(Slots&... slots) {
  (Ignore(slots), ...);
}

template <size_t kValue, class... Leading>
C_Status Answer(Leading..., size_t* answer) {
  *answer = kValue;
  return C_SUCCESS;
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
    return Health();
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
    if (IsPoisoned()) return C_FAILED;
    *block = memory.Take(size);
    return C_SUCCESS;
  };
  // As on CUDA, freeing waits for all work. If it fails, Paddle throws from a destructor and the process aborts.
  table.device_memory_deallocate = [](C_Device, void* block, size_t size) {
    if (IsPoisoned()) return C_FAILED;
    Drain(nullptr);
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
  IgnoreAll(table.initialize, table.init_device, table.set_device, table.deinit_device, table.finalize);
  DescribeDevice(table);
  ProvideMemory(table);
  ProvideStreams(table);
#ifdef PADDLE_3
  add_collectives(table);
  add_kernels();
#endif
}
