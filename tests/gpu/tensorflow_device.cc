// A TensorFlow pluggable device of type GPU, on the CUDA double. Its one op, SlowCopy, writes its
// output late, as a busy GPU would.

#include <malloc.h>

#include "double.h"
#include "tensorflow/c/experimental/stream_executor/stream_executor.h"
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

namespace {

using fake::Stream;
using Memory = SP_DeviceMemoryBase;

// TensorFlow calls from many threads, and the engine must not inherit a context from any of them.
struct InContext {
  InContext() {
    void* context;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxPushCurrent_v2(context);
  }
  ~InContext() { cuCtxPopCurrent_v2(nullptr); }
};

void copy(SP_Stream stream, void* to, const void* from, size_t bytes) {
  InContext(), cuMemcpyAsync(to, from, bytes, (Stream*)stream);
}

void add_memory(SP_StreamExecutor& e) {
  e.allocate = [](auto, uint64_t size, int64_t, Memory* memory) {
    memory->struct_size = SP_DEVICE_MEMORY_BASE_STRUCT_SIZE;
    InContext(), cuMemAlloc_v2(&memory->opaque, memory->size = size);
  };
  e.deallocate = [](auto, Memory* memory) { cuMemFree_v2(memory->opaque); };
  e.host_memory_allocate = [](auto, uint64_t size) { return memalign(256, size); };
  e.host_memory_deallocate = [](auto, void* memory) { std::free(memory); };
  e.get_allocator_stats = [](auto...) -> TF_Bool { return false; };
  e.device_memory_usage = [](auto, int64_t* free, int64_t* total) -> TF_Bool {
    return (*free = *total = int64_t{2} << 30) > 0;
  };
  e.memcpy_dtoh = [](auto, auto on, auto to, auto from, auto n, auto) {
    copy(on, to, from->opaque, n);
  };
  e.memcpy_htod = [](auto, auto on, auto to, auto from, auto n, auto) {
    copy(on, to->opaque, from, n);
  };
  e.memcpy_dtod = [](auto, auto on, auto to, auto from, auto n, auto) {
    copy(on, to->opaque, from->opaque, n);
  };
}

void add_streams(SP_StreamExecutor& e) {
  e.create_stream = [](auto, SP_Stream* stream, auto) { *stream = (SP_Stream) new Stream(0); };
  e.destroy_stream = [](auto...) {};
  e.get_stream_status = [](auto...) {};
  e.create_stream_dependency = [](auto, SP_Stream dependent, SP_Stream other, auto) {
    InContext scope;
    void* event;
    cuEventCreate(&event, 0);
    cuEventRecord(event, (Stream*)other);
    cuStreamWaitEvent((Stream*)dependent, event, 0);
    cuEventDestroy_v2(event);
  };
  e.create_event = [](auto, SP_Event* event, auto) {
    InContext(), cuEventCreate((void**)event, 0);
  };
  e.destroy_event = [](auto, SP_Event event) { cuEventDestroy_v2(event); };
  e.get_event_status = [](auto, SP_Event event) {
    return cuEventQuery(event) ? SE_EVENT_PENDING : SE_EVENT_COMPLETE;
  };
  e.record_event = [](auto, auto on, auto event, auto) {
    InContext(), cuEventRecord(event, (Stream*)on);
  };
  e.wait_for_event = [](auto, auto on, auto event, auto) {
    InContext(), cuStreamWaitEvent((Stream*)on, event, 0);
  };
  e.block_host_for_event = [](auto, SP_Event event, auto) {
    while (cuEventQuery(event)) fake::nap();
  };
  e.block_host_until_done = [](auto, SP_Stream stream, auto) {
    cuStreamSynchronize((Stream*)stream);
  };
  e.synchronize_all_activity = [](auto...) {};
  e.host_callback = [](auto, SP_Stream stream, SE_StatusCallbackFn call,
                       void* argument) -> TF_Bool {
    ((Stream*)stream)->defer([=] {
      TF_Status* status = TF_NewStatus();
      call(argument, status);
      TF_DeleteStatus(status);
    });
    return true;
  };
}

// TensorFlow insists on these, and the tests never reach them.
template <class... Functions>
void leave_unused(Functions&... functions) {
  ((functions = [](auto...) { fake::require(false, "this device call is not doubled"); }), ...);
}

void slow_copy(void*, TF_OpKernelContext* context) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor* input;
  TF_GetInput(context, 0, &input, status);
  int64_t count = TF_TensorElementCount(input);
  size_t bytes = TF_TensorByteSize(input);
  TF_Tensor* output = TF_AllocateOutput(context, 0, TF_FLOAT, &count, 1, bytes, status);
  SP_Stream stream = TF_GetStream(context, status);
  double_stall((Stream*)stream, 30);
  copy(stream, TF_TensorData(output), TF_TensorData(input), bytes);
  TF_DeleteTensor(input);
  TF_DeleteTensor(output);
  TF_DeleteStatus(status);
}

}  // namespace

void SE_InitPlugin(SE_PlatformRegistrationParams* params, TF_Status*) {
  params->platform->name = "DOUBLE";
  params->platform->type = "GPU";
  params->platform->use_bfc_allocator = params->platform->force_memory_growth = true;
  params->destroy_platform = [](auto) {};
  params->destroy_platform_fns = [](auto) {};
  SP_PlatformFns& fns = *params->platform_fns;
  fns.get_device_count = [](auto, int* count, auto) { *count = 1; };
  fns.create_device = [](auto, SE_CreateDeviceParams* p, auto) { p->device->ordinal = p->ordinal; };
  fns.create_device_fns = [](auto...) {};
  fns.create_stream_executor = [](auto, SE_CreateStreamExecutorParams* p, auto) {
    SP_StreamExecutor& e = *p->stream_executor;
    add_memory(e);
    add_streams(e);
    leave_unused(e.sync_memcpy_dtoh, e.sync_memcpy_htod, e.sync_memcpy_dtod, e.create_timer,
                 e.destroy_timer, e.start_timer, e.stop_timer, e.mem_zero, e.memset, e.memset32);
  };
  fns.create_timer_fns = [](auto, SP_TimerFns* timer, auto) {
    timer->nanoseconds = [](auto) { return uint64_t{0}; };
  };
  fns.destroy_device = [](auto...) {};
  fns.destroy_device_fns = [](auto...) {};
  fns.destroy_stream_executor = [](auto...) {};
  fns.destroy_timer_fns = [](auto...) {};
}

void TF_InitKernel() {
  TF_Status* status = TF_NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder("SlowCopy");
  TF_OpDefinitionBuilderAddInput(op, "input: float");
  TF_OpDefinitionBuilderAddOutput(op, "output: float");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder(
      "SlowCopy", TF_NewKernelBuilder("SlowCopy", "GPU", nullptr, slow_copy, nullptr), status);
  TF_DeleteStatus(status);
}
