// The calls that we make to the CUDA driver, from CUDA 9.2 on. They are declared here so that
// building needs no CUDA header; tests/gpu/declarations.cc compares them with cuda.h.
#pragma once

#include <cstddef>

#include "util/shared_library.h"

namespace hvdtf::cuda {

using Context = void*;
using Stream = void*;
using Event = void*;

constexpr int kNotReady = 600;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr int kNotCapturing = 0;
constexpr int kCaptureRelaxed = 2;

// X(name, suffix of the symbol, parameters). None of them waits for the device to go idle, except
// those that allocate, load and free, which run once per process set.
#define HVDTF_CUDA_CALLS(X)                                                                \
  X(cuDriverGetVersion, "", int*)                                                          \
  X(cuGetErrorString, "", int, const char**)                                               \
  X(cuStreamGetCtx, "", Stream, Context*)                                                  \
  X(cuCtxPushCurrent, "_v2", Context)                                                      \
  X(cuCtxPopCurrent, "_v2", Context*)                                                      \
  X(cuCtxGetDevice, "", int*)                                                              \
  X(cuCtxGetStreamPriorityRange, "", int*, int*)                                           \
  X(cuDeviceGetPCIBusId, "", char*, int, int)                                              \
  X(cuStreamCreateWithPriority, "", Stream*, unsigned, int)                                \
  X(cuStreamDestroy, "_v2", Stream)                                                        \
  X(cuStreamWaitEvent, "", Stream, Event, unsigned)                                        \
  X(cuEventCreate, "", Event*, unsigned)                                                   \
  X(cuEventDestroy, "_v2", Event)                                                          \
  X(cuEventRecord, "", Event, Stream)                                                      \
  X(cuEventQuery, "", Event)                                                               \
  X(cuMemAlloc, "_v2", char**, size_t)                                                     \
  X(cuMemFree, "_v2", char*)                                                               \
  X(cuMemHostAlloc, "", char**, size_t, unsigned)                                          \
  X(cuMemFreeHost, "", char*)                                                              \
  X(cuMemcpyAsync, "", char*, const char*, size_t, Stream)                                 \
  X(cuMemsetD8Async, "", char*, unsigned char, size_t, Stream)                             \
  X(cuModuleLoadData, "", void**, const void*)                                             \
  X(cuModuleUnload, "", void*)                                                             \
  X(cuModuleGetFunction, "", void**, void*, const char*)                                   \
  X(cuLaunchKernel, "", void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Stream, void**, void**)

// These are null in a driver older than CUDA 10.1.
constexpr int kWithCaptureModes = 10010;
#define HVDTF_CUDA_CAPTURE_CALLS(X)        \
  X(cuStreamIsCapturing, "", Stream, int*) \
  X(cuThreadExchangeStreamCaptureMode, "", int*)

struct Driver {
  explicit Driver(const char* path) {
    SharedLibrary library(path);
#define X(name, suffix, ...) library.bind(#name suffix, name);
    HVDTF_CUDA_CALLS(X)
    int version = 0;
    if (cuDriverGetVersion(&version) != 0 || version < kWithCaptureModes) return;
    HVDTF_CUDA_CAPTURE_CALLS(X)
#undef X
  }

  void check(int result, const char* doing) const {
    if (result == 0) return;
    const char* words = nullptr;
    cuGetErrorString(result, &words);
    throw Error(HVDTF_ENDED, "CUDA error ", result, " (", words ? words : "unknown", ") while ",
                doing);
  }

#define X(name, suffix, ...) int (*name)(__VA_ARGS__) = nullptr;
  HVDTF_CUDA_CALLS(X)
  HVDTF_CUDA_CAPTURE_CALLS(X)
#undef X
};

}  // namespace hvdtf::cuda
