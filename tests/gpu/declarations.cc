// Compiles only if the engine's declarations agree with NVIDIA's headers.

#include <cuda.h>
#include <nccl.h>

#include <string_view>
#include <type_traits>

// The real header renames calls with macros, such as cuMemAlloc to cuMemAlloc_v2.
#define SYMBOL(name) TEXT(name)
#define TEXT(name) #name

#include "gpu/driver.h"
#include "gpu/nccl_api.h"

namespace cuda = hvdtf::cuda;
namespace nccl = hvdtf::nccl;
using namespace cuda;
using namespace nccl;

// Whether a value is passed in the same way, and what it points to has the same size.
template <class Ours, class Theirs>
constexpr bool is_alike() {
  using Target = std::remove_cv_t<std::remove_pointer_t<Ours>>;
  if constexpr (std::is_void_v<Theirs>) {
    return true;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs> &&
                       !std::is_void_v<Target> && !std::is_same_v<Target, nccl::Config>) {
    return is_alike<Target, std::remove_pointer_t<Theirs>>();
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_class_v<Ours> == std::is_class_v<Theirs> &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
  }
}

template <class R, class... Ours, class S, class... Theirs>
constexpr bool is_same_call(R (*)(Ours...), S (*)(Theirs...)) {
  return is_alike<R, S>() && (is_alike<Ours, Theirs>() && ...);
}

#define X(name, suffix, ...)                                            \
  static_assert(std::string_view(#name suffix) == SYMBOL(name), #name); \
  static_assert(is_same_call((int (*)(__VA_ARGS__)) nullptr, &::name), #name);
HVDTF_CUDA_CALLS(X)
HVDTF_CUDA_CAPTURE_CALLS(X)
#undef X

#define X(name, since, result, ...) \
  static_assert(is_same_call((result (*)(__VA_ARGS__)) nullptr, &::name), #name);
HVDTF_NCCL_CALLS(X)
#undef X

#define SAME(ours, theirs) static_assert(static_cast<long>(ours) == static_cast<long>(theirs))
SAME(cuda::kNotReady, CUDA_ERROR_NOT_READY);
SAME(cuda::kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
SAME(cuda::kEventDisableTiming, CU_EVENT_DISABLE_TIMING);
SAME(cuda::kCaptureRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(cuda::kNotCapturing, CU_STREAM_CAPTURE_STATUS_NONE);
SAME(nccl::kCudaError, ncclUnhandledCudaError);
SAME(nccl::kInProgress, ncclInProgress);
SAME(nccl::kWithAbort, NCCL_VERSION(2, 4, 0));
SAME(nccl::kWithSend, NCCL_VERSION(2, 7, 0));
SAME(nccl::kWithSeveralSends, NCCL_VERSION(2, 8, 0));
SAME(nccl::kWithBfloat16, NCCL_VERSION(2, 10, 0));
SAME(nccl::kWithNonBlocking, NCCL_VERSION(2, 14, 0));
SAME(nccl::kWithThreadPerGroup, NCCL_VERSION(2, 23, 0));
SAME(nccl::kWithSharedGpus, NCCL_VERSION(2, 30, 0));
SAME(nccl::kSum, ncclSum);
SAME(nccl::kProd, ncclProd);
SAME(nccl::kMax, ncclMax);
SAME(nccl::kMin, ncclMin);
SAME(nccl::kI8, ncclInt8);
SAME(nccl::kU8, ncclUint8);
SAME(nccl::kI32, ncclInt32);
SAME(nccl::kU32, ncclUint32);
SAME(nccl::kI64, ncclInt64);
SAME(nccl::kU64, ncclUint64);
SAME(nccl::kF16, ncclFloat16);
SAME(nccl::kF32, ncclFloat32);
SAME(nccl::kF64, ncclFloat64);
SAME(nccl::kBf16, ncclBfloat16);

constexpr ncclConfig_t kDefaults = NCCL_CONFIG_INITIALIZER;
SAME(nccl::Config().magic, kDefaults.magic);
SAME(offsetof(nccl::Config, size), offsetof(ncclConfig_t, size));
SAME(offsetof(nccl::Config, magic), offsetof(ncclConfig_t, magic));
SAME(offsetof(nccl::Config, version), offsetof(ncclConfig_t, version));
SAME(offsetof(nccl::Config, blocking), offsetof(ncclConfig_t, blocking));
SAME(nccl::Config().size, offsetof(ncclConfig_t, cgaClusterSize));
