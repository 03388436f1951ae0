// A CUDA driver backed by host memory. It defers all work, so that a missing wait shows as a
// wrong value, and it runs the real source of our kernels. It has DOUBLE_GPU_COUNT devices.

#include <malloc.h>
#include <unistd.h>

#include <cstring>
#include <vector>

#include "double.h"
#include "half.h"

#define HVDTF_DEVICE inline
#include "gpu/dot_kernel.h"

using namespace fake;

namespace {

constexpr int kInvalidContext = 201, kNotReady = 600, kNotInCapture = 900, kCaptureBroken = 901;
constexpr int kLaunchFailed = 719;
constexpr int kMostDevices = 8;
int primary_contexts[kMostDevices];
// Never destroyed, since exit handlers call the driver after the thread's variables have ended.
thread_local std::vector<void*>& contexts = *new std::vector<void*>;

int current_device() { return static_cast<int*>(contexts.back()) - primary_contexts; }

std::mutex streams_mutex;
std::vector<Stream*>& streams = *new std::vector<Stream*>;  // outlives the threads that use it

Stream* make_stream() {
  std::lock_guard<std::mutex> lock(streams_mutex);
  return streams.emplace_back(new Stream(current_device()));
}

// A graph capture in the global mode. A call that is unsafe during one fails and breaks it, unless
// the calling thread has left that mode.
std::atomic<Stream*> capturing{nullptr};
std::atomic<bool> is_capture_broken{false};
thread_local int capture_mode = 0;

// An event stands for its latest record.
using Flag = std::shared_ptr<std::atomic<bool>>;
Flag& latest(void* event) { return *static_cast<Flag*>(event); }

// A kernel has trapped. Whatever waits for the device fails from then on.
std::atomic<bool> has_trapped{false};

Flag mark(Stream* stream) {
  Flag flag = std::make_shared<std::atomic<bool>>(false);
  double_stream(stream)->defer([flag] { *flag = true; });
  return flag;
}

void wait_for(const Flag& flag) {
  while (!*flag) nap();
}

}  // namespace

#define NEEDS_CONTEXT \
  if (contexts.empty() || !contexts.back()) return kInvalidContext
#define UNSAFE_IN_CAPTURE \
  if (capturing && capture_mode == 0) return is_capture_broken = true, kNotInCapture

extern "C" {

Counters double_counters;

Stream* double_stream(Stream* stream) {
  static std::mutex mutex;
  static Stream* defaults[kMostDevices];
  if (stream) return stream;
  require(!contexts.empty() && contexts.back(), "the default stream needs a current context");
  std::lock_guard<std::mutex> lock(mutex);
  Stream*& own = defaults[current_device()];
  return own ? own : own = make_stream();
}

void double_synchronize() {
  std::unique_lock<std::mutex> lock(streams_mutex);
  const std::vector<Stream*> all = streams;
  lock.unlock();
  for (Stream* stream : all) {
    if (stream->device == current_device()) wait_for(mark(stream));
  }
}

void double_stall(Stream* stream, int milliseconds) {
  double_stream(stream)->defer(
      [=] { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); });
}

void double_hold(Stream* stream, const std::atomic<bool>* is_released) {
  double_stream(stream)->defer([=] {
    while (!*is_released) nap();
  });
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = setting("DOUBLE_CUDA_VERSION", 12040), 0; }
int cuGetErrorString(int, const char** words) { return *words = "an error of the double", 0; }
int cuDeviceGetCount(int* count) { return *count = setting("DOUBLE_GPU_COUNT", 1), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "Double"), 0; }
// Unless told how many GPUs the ranks share, each process has one of its own.
int cuDeviceGetPCIBusId(char* id, int size, int device) {
  return std::snprintf(id, size, "0000:%d", std::getenv("DOUBLE_GPU_COUNT") ? device : getpid()), 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  double_counters.devices_used |= 1 << device;
  return *context = &primary_contexts[device], 0;
}
int cuStreamGetCtx(Stream* stream, void** context) {
  if (stream) return *context = &primary_contexts[stream->device], 0;
  NEEDS_CONTEXT;
  return *context = contexts.back(), 0;
}
int cuCtxGetCurrent(void** context) {
  return *context = contexts.empty() ? nullptr : contexts.back(), 0;
}
int cuCtxSetCurrent(void* context) { return contexts = {context}, 0; }
int cuCtxPushCurrent_v2(void* context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(void**) { return contexts.pop_back(), 0; }
int cuCtxGetDevice(int* device) {
  NEEDS_CONTEXT;
  return *device = current_device(), 0;
}
int cuCtxSynchronize() {
  NEEDS_CONTEXT;
  return double_synchronize(), has_trapped ? kLaunchFailed : 0;
}
int cuCtxGetStreamPriorityRange(int* lowest, int* highest) { return *lowest = 0, *highest = -1, 0; }

int cuStreamCreateWithPriority(Stream** stream, unsigned, int) {
  NEEDS_CONTEXT;
  return *stream = make_stream(), 0;
}
int cuStreamDestroy_v2(Stream*) { return 0; }
int cuStreamSynchronize(Stream* stream) {
  return wait_for(mark(stream)), has_trapped ? kLaunchFailed : 0;
}
int cuStreamWaitEvent(Stream* stream, void* event, unsigned) {
  NEEDS_CONTEXT;
  double_stream(stream)->defer([flag = std::atomic_load(&latest(event))] { wait_for(flag); });
  return 0;
}

int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
  return double_stream(stream)->defer([=] { function(argument); }), 0;
}

int cuStreamBeginCapture_v2(Stream* stream, int) { return capturing = stream, 0; }
int cuStreamEndCapture(Stream*, void**) {
  return capturing = nullptr, is_capture_broken.exchange(false) ? kCaptureBroken : 0;
}
int cuStreamIsCapturing(Stream* stream, int* status) {
  return *status = stream && stream == capturing, 0;
}
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }

int cuEventCreate(void** event, unsigned) {
  NEEDS_CONTEXT;
  return *event = new Flag(new std::atomic<bool>(true)), 0;
}
int cuEventDestroy_v2(void* event) { return delete &latest(event), 0; }
int cuEventRecord(void* event, Stream* stream) {
  NEEDS_CONTEXT;
  return std::atomic_store(&latest(event), mark(stream)), 0;
}
int cuEventQuery(void* event) {
  UNSAFE_IN_CAPTURE;
  const bool has_passed = *std::atomic_load(&latest(event));
  return has_trapped ? kLaunchFailed : has_passed ? 0 : kNotReady;
}

int cuMemAlloc_v2(void** address, size_t bytes) {
  NEEDS_CONTEXT;
  UNSAFE_IN_CAPTURE;
  void* memory = memalign(256, bytes);
  std::memset(memory, 0x7b, std::min<size_t>(bytes, 64 << 20));  // new memory is not zeros
  double_counters.device_bytes += malloc_usable_size(memory);
  return *address = (void*)(uintptr_t(memory) | kDeviceBit), 0;
}
int cuMemFree_v2(void* address) {
  double_counters.device_bytes -= malloc_usable_size(behind_device(address));
  return std::free(behind(address)), 0;
}
int cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  NEEDS_CONTEXT;
  UNSAFE_IN_CAPTURE;
  return *address = memalign(4096, bytes), 0;
}
int cuMemFreeHost(void* address) { return std::free(address), 0; }
int cuMemcpyAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  NEEDS_CONTEXT;
  ++double_counters.copies;
  if (is_device(from) && !is_device(to)) double_counters.bytes_to_host += bytes;
  return double_stream(stream)->defer([=] { std::memmove(behind(to), behind(from), bytes); }), 0;
}
int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
  return double_stream(stream)->defer([=] { std::memset(behind_device(to), value, bytes); }), 0;
}

int cuModuleLoadData(void** module, const char* ptx) {
  NEEDS_CONTEXT;
  return *module = strdup(ptx), 0;
}
int cuModuleUnload(void* module) { return std::free(module), 0; }
int cuModuleGetFunction(void** function, char* module, const char* name) {
  *function = std::strstr(module, (std::string(".entry ") + name + "(").c_str());
  return *function ? 0 : 500;
}

int cuLaunchKernel(const char* function, unsigned blocks, unsigned, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned, Stream* stream, void** arguments, void**) {
  NEEDS_CONTEXT;
  require(blocks > 0, "a launch of no blocks");
  if (std::strncmp(function, ".entry hvdtf_guard", 18) == 0) {
    auto* is_tripped = *static_cast<std::atomic<int>**>(arguments[0]);
    return stream->defer([=] { has_trapped = has_trapped || *is_tripped; }), 0;
  }
  ++double_counters.launches;
  auto launch = [&](auto table) {
    stream->defer([=] {
      for (unsigned block = blocks; block-- > 0;) {
        for (unsigned thread = 0; thread < threads; ++thread) run_thread(table, block, thread);
      }
    });
    return 0;
  };
  if (std::strncmp(function, ".entry hvdtf_dots", 17) == 0) {
    auto table = *static_cast<hvdtf::dot_kernel::Table*>(arguments[0]);
    table.vectors = behind_device(table.vectors);
    table.sums = reinterpret_cast<double*>(behind_device(table.sums));
    return launch(table);
  }
  auto table = *static_cast<hvdtf::pack_kernel::Table*>(arguments[0]);
  for (unsigned i = 0; i < table.item_count; ++i) {
    table.items[i].from = behind_device(table.items[i].from);
    table.items[i].to = behind_device(table.items[i].to);
  }
  return launch(table);
}
}
