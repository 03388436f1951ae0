// What real CUDA builds of TensorFlow and PyTorch need beyond cuda_double.cc: more of the driver,
// and the runtime on top of it. Their own kernels cannot run, and fail when launched.

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "double.h"

using namespace fake;

namespace {

constexpr int kNotReady = 600, kNotSupported = 801, kNotFound = 500;
constexpr size_t kMemory = size_t{2} << 30;
thread_local int last_error = 0;

// The start of cudaDeviceProp. CUDA 13 has padding in place of the clock's rate.
struct Properties {
  char name[256], uuid[16], luid[8];
  unsigned node_mask;
  size_t memory, shared_memory;
  int registers, warp;
  size_t pitch;
  int threads, block[3], grid[3];
  int clock_rate;
  size_t constant_memory;
  int major, minor;
};

}  // namespace

extern "C" {

int cuCtxSetCurrent(void*);
int cuDeviceGetCount(int*);
int cuDriverGetVersion(int*);
int cuMemHostAlloc(void**, size_t, unsigned);
int cuMemsetD8Async(void*, unsigned char, size_t, Stream*);
int cuStreamIsCapturing(Stream*, int*);
int cuThreadExchangeStreamCaptureMode(int*);

// The driver.

int cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kWarpSize = 10, kMultiprocessors = 16, kMajor = 75, kMinor = 76;
  *value = attribute == kMajor             ? 7
           : attribute == kMinor           ? 5
           : attribute == kWarpSize        ? 32
           : attribute == kMultiprocessors ? 16
                                           : 1024;
  return 0;
}
int cuDeviceComputeCapability(int* major, int* minor, int) { return *major = 7, *minor = 5, 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = kMemory, 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = kMemory, 0; }
int cuDeviceCanAccessPeer(int* can, int, int) { return *can = 0, 0; }
int cuGetErrorName(int, const char** name) { return *name = "an error of the double", 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  return *flags = 0, *is_active = double_counters.devices_used >> device & 1, 0;
}
int cuDevicePrimaryCtxSetFlags(int, unsigned) { return 0; }
int cuDevicePrimaryCtxSetFlags_v2(int, unsigned) { return 0; }
int cuDevicePrimaryCtxRelease(int) { return 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxSynchronize();
int cuStreamCreate(Stream** stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}
int cuStreamQuery(Stream* stream) { return double_stream(stream)->is_idle() ? 0 : kNotReady; }
int cuEventSynchronize(void* event) {
  while (cuEventQuery(event) == kNotReady) nap();
  return 0;
}
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
  return cuMemcpyAsync(to, from, bytes, stream);
}
int cuMemcpyDtoHAsync_v2(void*, const void*, size_t, Stream*)
    __attribute__((alias("cuMemcpyHtoDAsync_v2")));
int cuMemcpyDtoDAsync_v2(void*, const void*, size_t, Stream*)
    __attribute__((alias("cuMemcpyHtoDAsync_v2")));
int cuMemsetD32Async(void* to, unsigned value, size_t count, Stream* stream) {
  double_stream(stream)->defer([=] { std::fill_n((unsigned*)behind_device(to), count, value); });
  return 0;
}
int cuMemsetD32_v2(void* to, unsigned value, size_t count) {
  return cuMemsetD32Async(to, value, count, nullptr) || cuStreamSynchronize(nullptr);
}
int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* argument) {
  return double_stream(stream)->defer([=] { function(argument); }), 0;
}

// Virtual memory, in which reserving addresses does all the work.
int cuMemGetAllocationGranularity(size_t* bytes) { return *bytes = 256, 0; }
int cuMemAddressReserve(void** address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int cuMemAddressFree(void* address) { return cuMemFree_v2(address); }
int cuMemCreate(uint64_t* handle) { return *handle = 1, 0; }
int cuMemRelease() { return 0; }
int cuMemMap() { return 0; }
int cuMemUnmap() { return 0; }
int cuMemSetAccess() { return 0; }

// NVML, without which the latest TensorFlow sees no GPU.

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

// The runtime. A thread that has chosen no device gets a context on device 0.

int cudaSetDevice(int device) {
  void* context;
  return cuDevicePrimaryCtxRetain(&context, device) || cuCtxSetCurrent(context);
}
int cudaGetDevice(int* device) { return cuCtxGetDevice(device) ? *device = 0 : 0; }
static void enter() {
  if (int device; cuCtxGetDevice(&device)) cudaSetDevice(0);
}

int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaGetLastError() { return std::exchange(last_error, 0); }
int cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(int) { return "the double cannot do this"; }
int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}
int cudaGetDeviceProperties(Properties* properties, int) {
  *properties = {"Double", {},    {},      0,    kMemory,          49152,
                 65536,    32,    kMemory, 1024, {1024, 1024, 64}, {1 << 30, 65535, 65535},
                 1000,     65536, 7,       5};
  return 0;
}
int cudaGetDeviceProperties_v2(Properties*, int) __attribute__((alias("cudaGetDeviceProperties")));
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, long,
                                     int* found) {
  *function = dlsym(RTLD_DEFAULT, (name + std::string("_v2")).c_str());
  if (!*function) *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)+[] { return kNotFound; };
  if (found) *found = 0;
  return 0;
}
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -1, 0; }
int cudaThreadExchangeStreamCaptureMode(int* mode) {
  return cuThreadExchangeStreamCaptureMode(mode);
}
int cudaStreamIsCapturing(Stream* stream, int* status) {
  return cuStreamIsCapturing(stream, status);
}
int cudaStreamGetCaptureInfo(Stream* stream, int* status) {
  return cuStreamIsCapturing(stream, status);
}

// X(the runtime's name, the driver's, parameters, arguments)
#define X(name, driver, parameters, ...) \
  int name parameters { return enter(), driver(__VA_ARGS__); }
X(cudaDeviceSynchronize, cuCtxSynchronize, ())
X(cudaMemGetInfo, cuMemGetInfo_v2, (size_t* free, size_t* total), free, total)
X(cudaMalloc, cuMemAlloc_v2, (void** address, size_t bytes), address, bytes)
X(cudaHostAlloc, cuMemHostAlloc, (void** address, size_t bytes, unsigned), address, bytes, 0)
X(cudaMemsetAsync, cuMemsetD8Async, (void* to, int value, size_t bytes, Stream* on), to, value,
  bytes, on)
X(cudaMemcpyAsync, cuMemcpyAsync, (void* to, void* from, size_t bytes, int, Stream* on), to, from,
  bytes, on)
X(cudaStreamCreateWithPriority, cuStreamCreate, (Stream * *stream, unsigned flags, int), stream,
  flags)
X(cudaStreamQuery, cuStreamQuery, (Stream * stream), stream)
X(cudaStreamSynchronize, cuStreamSynchronize, (Stream * stream), stream)
X(cudaStreamWaitEvent, cuStreamWaitEvent, (Stream * stream, void* event, unsigned), stream, event,
  0)
X(cudaEventCreateWithFlags, cuEventCreate, (void** event, unsigned flags), event, flags)
X(cudaEventRecord, cuEventRecord, (void* event, Stream* stream), event, stream)
X(cudaEventRecordWithFlags, cuEventRecord, (void* event, Stream* stream, unsigned), event, stream)
X(cudaEventQuery, cuEventQuery, (void* event), event)
X(cudaEventSynchronize, cuEventSynchronize, (void* event), event)
X(cudaEventDestroy, cuEventDestroy_v2, (void* event), event)
#undef X

int cudaFree(void* address) {
  enter();
  return address ? cuCtxSynchronize() || cuMemFree_v2(address) : 0;
}
// PyTorch asks only about pinned host memory: DDP's, and the sharded optimizer's state.
int cudaPointerGetAttributes(int* type_and_device, const void*) {
  constexpr int kHost = 1;
  type_and_device[0] = kHost;
  return cudaGetDevice(&type_and_device[1]);
}
int cudaEventElapsedTime(float* milliseconds) { return *milliseconds = 1, 0; }
int cudaLaunchKernel() { return last_error = kNotSupported; }
int __cudaLaunchKernel() { return last_error = kNotSupported; }
}

// Before each copy, TensorFlow 1.15 checks the pointers with a copy of NVIDIA's runtime that is
// linked into it, and that one needs a real driver. These replace its three wrappers of a copy.
struct CUstream_st;
namespace stream_executor::gpu {

class GpuContext;
using Address = unsigned long long;

static bool copy(void* to, const void* from, size_t bytes, CUstream_st* raw) {
  Stream* stream = reinterpret_cast<Stream*>(raw);
  return cudaSetDevice(stream->device) == 0 && cuMemcpyAsync(to, from, bytes, stream) == 0;
}

struct GpuDriver {
  static bool AsynchronousMemcpyH2D(GpuContext*, Address, const void*, Address, CUstream_st*);
  static bool AsynchronousMemcpyD2H(GpuContext*, void*, Address, Address, CUstream_st*);
  static bool AsynchronousMemcpyD2D(GpuContext*, Address, Address, Address, CUstream_st*);
};
bool GpuDriver::AsynchronousMemcpyH2D(GpuContext*, Address to, const void* from, Address bytes,
                                      CUstream_st* on) {
  return copy((void*)to, from, bytes, on);
}
bool GpuDriver::AsynchronousMemcpyD2H(GpuContext*, void* to, Address from, Address bytes,
                                      CUstream_st* on) {
  return copy(to, (void*)from, bytes, on);
}
bool GpuDriver::AsynchronousMemcpyD2D(GpuContext*, Address to, Address from, Address bytes,
                                      CUstream_st* on) {
  return copy((void*)to, (void*)from, bytes, on);
}

}  // namespace stream_executor::gpu
