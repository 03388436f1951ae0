// A CUDA driver backed by host memory. It defers all work, so that a missing wait shows as a
// wrong value, and it runs the real source of the packing kernel.

#include <malloc.h>
#include <unistd.h>

#include <cstring>
#include <vector>

#include "double.h"
#include "half.h"

#define HVDTF_DEVICE inline
#include "gpu/pack_kernel.h"

using namespace fake;

namespace {

constexpr int kInvalidContext = 201, kNotReady = 600;
int the_context;
thread_local std::vector<void*> contexts;

// An event stands for its latest record.
using Flag = std::shared_ptr<std::atomic<bool>>;
Flag& latest(void* event) { return *static_cast<Flag*>(event); }

Flag mark(Stream* stream) {
  Flag flag = std::make_shared<std::atomic<bool>>(false);
  stream->defer([flag] { *flag = true; });
  return flag;
}

void wait_for(const Flag& flag) {
  while (!*flag) nap();
}

}  // namespace

#define NEEDS_CONTEXT \
  if (contexts.empty()) return kInvalidContext

extern "C" {

Counters double_counters;

void double_stall(Stream* stream, int milliseconds) {
  stream->defer([=] { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); });
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 12040, 0; }
int cuGetErrorString(int, const char** words) { return *words = "an error of the double", 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "Double"), 0; }
int cuDeviceGetPCIBusId(char* id, int size, int) {
  return std::snprintf(id, size, "0000:%d", std::getenv("DOUBLE_SHARED_GPU") ? 0 : getpid()), 0;
}

int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &the_context, 0; }
int cuStreamGetCtx(Stream* stream, void** context) {
  return *context = &the_context, stream ? 0 : kInvalidContext;
}
int cuCtxSetCurrent(void* context) { return contexts = {context}, 0; }
int cuCtxPushCurrent_v2(void* context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(void**) { return contexts.pop_back(), 0; }
int cuCtxGetDevice(int* device) {
  NEEDS_CONTEXT;
  return *device = 0;
}
int cuCtxGetStreamPriorityRange(int* lowest, int* highest) { return *lowest = 0, *highest = -1, 0; }

int cuStreamCreateWithPriority(Stream** stream, unsigned, int) {
  NEEDS_CONTEXT;
  return *stream = new Stream, 0;
}
int cuStreamDestroy_v2(Stream*) { return 0; }
int cuStreamSynchronize(Stream* stream) { return wait_for(mark(stream)), 0; }
int cuStreamWaitEvent(Stream* stream, void* event, unsigned) {
  NEEDS_CONTEXT;
  return stream->defer([flag = std::atomic_load(&latest(event))] { wait_for(flag); }), 0;
}

int cuEventCreate(void** event, unsigned) {
  NEEDS_CONTEXT;
  return *event = new Flag(new std::atomic<bool>(true)), 0;
}
int cuEventDestroy_v2(void* event) { return delete &latest(event), 0; }
int cuEventRecord(void* event, Stream* stream) {
  NEEDS_CONTEXT;
  return std::atomic_store(&latest(event), mark(stream)), 0;
}
int cuEventQuery(void* event) { return *std::atomic_load(&latest(event)) ? 0 : kNotReady; }

int cuMemAlloc_v2(void** address, size_t bytes) {
  NEEDS_CONTEXT;
  void* memory = memalign(256, bytes);
  double_counters.device_bytes += malloc_usable_size(memory);
  return *address = (void*)(uintptr_t(memory) | kDeviceBit), 0;
}
int cuMemFree_v2(void* address) {
  double_counters.device_bytes -= malloc_usable_size(behind_device(address));
  return std::free(behind(address)), 0;
}
int cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  NEEDS_CONTEXT;
  return *address = memalign(4096, bytes), 0;
}
int cuMemFreeHost(void* address) { return std::free(address), 0; }
int cuMemcpyAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  NEEDS_CONTEXT;
  ++double_counters.copies;
  return stream->defer([=] { std::memmove(behind(to), behind(from), bytes); }), 0;
}
int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
  return stream->defer([=] { std::memset(behind_device(to), value, bytes); }), 0;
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

int cuLaunchKernel(void*, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, Stream* stream, void** arguments, void**) {
  NEEDS_CONTEXT;
  ++double_counters.launches;
  auto table = *static_cast<hvdtf::pack_kernel::Table*>(arguments[0]);
  for (unsigned i = 0; i < table.item_count; ++i) {
    table.items[i].from = behind_device(table.items[i].from);
    table.items[i].to = behind_device(table.items[i].to);
  }
  stream->defer([=] {
    for (unsigned block = blocks; block-- > 0;) {
      for (unsigned thread = 0; thread < threads; ++thread) {
        hvdtf::pack_kernel::run_thread(table, block, thread);
      }
    }
  });
  return 0;
}
}
