// The custom call that runs one stage of a compiled function: it submits all of the stage's
// collectives, and then waits for them. On a GPU it waits only until their work is queued, and
// XLA's stream waits for the rest. stage.py writes its configuration.
//
// Between hosts, further calls before a stage post its large allreduces, so that they travel while
// the backward pass goes on. The stage then collects those, instead of submitting them.

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "configuration.h"
#include "posted.h"
#include "xla/service/custom_call_status_internal.h"
#include "xla/service/custom_call_target_registry.h"

namespace hvdtf_xla {
namespace {

class Stage {
 public:
  // On a GPU, `stream` is XLA's. It may be null, for the default stream. A post has no `results`.
  Stage(const void* const* operands, void* const* results, bool on_gpu, void* stream)
      : operands_(operands + 1),
        results_(results ? results + 1 : nullptr),
        on_gpu_(on_gpu),
        stream_(stream) {}

  // Returns the first failure, in the form that library.py reads, or nothing.
  std::optional<std::string> run(const Configuration& configuration) {
    for (const Assumption& assumption : configuration.assumptions) check(assumption);
    if (failure_) return failure_;
    // All memory is taken first: nothing may throw once the engine points into this object.
    std::vector<Call> calls;
    calls.reserve(configuration.collectives.size());
    for (const Collective& collective : configuration.collectives) {
      calls.push_back(bind(collective));
      calls.back().posted = Posted::take(collective.request.process_set, calls.back().key);
    }
    unfinished_ = calls.size();
    for (Call& call : calls) {
      if (call.posted) {
        call.posted->when_done([this](int status, const char* text) { finish(status, text); });
      } else {
        submit(call, &call == &calls.back());
      }
    }

    std::unique_lock<std::mutex> lock(mutex_);
    changed_.wait(lock, [&] { return unfinished_ == 0 || failure_; });
    if (unfinished_ > 0) {  // as when TensorFlow cancels a step
      is_cancelled_ = true;
      lock.unlock();
      for (Call& call : calls) {
        if (call.posted) call.posted->cancel();
      }
      hvdtf_notice_cancellation();
      lock.lock();
      changed_.wait(lock, [&] { return unfinished_ == 0; });
    }
    for (const Call& call : calls) {
      if (call.posted && !failure_) call.posted->copy_to(call.results);
    }
    return failure_;
  }

  // Starts the one allreduce of the configuration, on a copy of its input.
  void post(const Configuration& configuration) {
    Call call = bind(configuration.collectives.at(0));
    Posted::start(request_of(call));
  }

 private:
  // One run of a collective.
  struct Call {
    Stage* stage;
    const Collective* collective;
    std::string key;
    std::vector<hvdtf_tensor> tensors;
    std::vector<const char*> labels;
    std::vector<int32_t> received_splits;
    void* const* results;
    std::shared_ptr<Posted> posted;
  };

  void check(const Assumption& assumption) {
    const int value = hvdtf_query(assumption.what.c_str(), assumption.process_set);
    if (value == HVDTF_QUERY_NOT_RUNNING) {
      fail(HVDTF_NOT_RUNNING, "Horovod has not been initialized; use hvd.init().");
    } else if (value != assumption.value) {
      fail(HVDTF_MISMATCH, "XLA compiled this function for a " + assumption.what + " of " +
                               std::to_string(assumption.value) + ", but here it is " +
                               std::to_string(value) + ". Trace it again on this rank.");
    }
  }

  Call bind(const Collective& collective) {
    Call call{this, &collective, collective.key, {}, {}, {}, results_, nullptr};
    for (const Tensor& tensor : collective.tensors) {
      void* result = results_ ? *results_++ : nullptr;
      // With other rows, the engine asks for the output, and so tells how many there are.
      call.tensors.push_back({tensor.dtype, static_cast<int32_t>(tensor.shape.size()),
                              tensor.shape.data(), tensor.bytes, *operands_++,
                              tensor.result_rows < 0 ? result : nullptr});
    }
    // The key ends as in the shim. Iterations run one after another, so they also pair up on a GPU,
    // where the host cannot read a counter.
    int64_t iteration = 0;
    for (size_t bytes : collective.counter_bytes) {
      const void* counter = *operands_++;
      if (on_gpu_) continue;
      iteration = bytes == 8 ? *static_cast<const int64_t*>(counter)
                             : *static_cast<const int32_t*>(counter);
      call.key += " in iteration " + std::to_string(iteration);
    }
    if (iteration > 0) call.key += " @" + std::to_string(iteration);
    for (const std::string& label : collective.labels) call.labels.push_back(label.c_str());
    if (collective.request.kind == HVDTF_ALLTOALL) {
      call.received_splits.resize(std::max(0, hvdtf_query("size", collective.request.process_set)));
    }
    return call;
  }

  // Without the callbacks.
  hvdtf_request request_of(Call& call) const {
    hvdtf_request request = call.collective->request;
    request.key = call.key.data();
    request.key_bytes = call.key.size();
    request.origin = call.collective->origin.c_str();
    request.on_gpu = on_gpu_ && !call.tensors.empty();
    request.ends_on_stream = true;
    request.stream = stream_;
    request.tensors = call.tensors.data();
    request.tensor_count = call.tensors.size();
    request.labels = call.labels.data();
    request.label_count = call.labels.size();
    request.answer = call.received_splits.data();
    request.needs_everyone = request.kind == HVDTF_ALLGATHER;  // its rows are fixed
    return request;
  }

  void submit(Call& call, bool is_last) {
    hvdtf_request request = request_of(call);
    request.inline_progress = is_last;
    request.context = &call;
    request.allocate = [](void* call, size_t index, int64_t rows, int64_t first_row, size_t) {
      return result_of(*static_cast<Call*>(call), index, rows, first_row);
    };
    request.is_cancelled = [](void* call) -> int {
      return static_cast<Call*>(call)->stage->is_cancelled_;
    };
    request.done = [](void* call, int status, const char* message) {
      static_cast<Call*>(call)->stage->finish(status, message);
    };
    hvdtf_submit(&request);
  }

  static void* result_of(const Call& call, size_t index, int64_t rows, int64_t first_row) {
    const Tensor& tensor = call.collective->tensors[index];
    if (rows == tensor.result_rows && (tensor.first_row < 0 || tensor.first_row == first_row)) {
      return call.results[index];
    }
    call.stage->fail(HVDTF_MISMATCH, "XLA compiled '" + call.key +
                                         "' for other rows than this rank has. Trace the function "
                                         "again on this rank, with equal rows on all ranks.");
    return nullptr;
  }

  void fail(int status, const std::string& message) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!failure_) failure_ = "[hvd_tf status " + std::to_string(status) + "] " + message;
  }

  void finish(int status, const char* message) {
    if (status != HVDTF_OK) fail(status, message);
    std::lock_guard<std::mutex> lock(mutex_);  // also keeps this object alive for the notification
    if (--unfinished_ == 0 || failure_) changed_.notify_one();
  }

  // The next of each. The first is the token that orders the stages, whose value means nothing.
  const void* const* operands_;
  void* const* results_;
  const bool on_gpu_;
  void* const stream_;

  std::mutex mutex_;
  std::condition_variable changed_;
  size_t unfinished_ = 0;
  std::optional<std::string> failure_;
  // Stored before hvdtf_notice_cancellation, which makes the engine read it.
  std::atomic<bool> is_cancelled_{false};
};

}  // namespace
}  // namespace hvdtf_xla

using namespace hvdtf_xla;

// The status is written directly, since 2.15 does not export XlaCustomCallStatusSetFailure.

extern "C" void hvdtf_xla_on_cpu(void* results, const void** operands, const char* text,
                                 size_t bytes, XlaCustomCallStatus* status) try {
  const Configuration configuration({text, bytes});
  // A lone result, which is the token, comes without a table of pointers.
  void** table =
      configuration.count(&Collective::tensors) ? static_cast<void**>(results) : &results;
  status->message = Stage(operands, table, false, nullptr).run(configuration);
} catch (const std::exception& error) {
  status->message = error.what();
}

extern "C" void hvdtf_xla_on_gpu(void* stream, void** buffers, const char* text, size_t bytes,
                                 XlaCustomCallStatus* status) try {
  const Configuration configuration({text, bytes});
  void** results = buffers + 1 + configuration.count(&Collective::tensors) +
                   configuration.count(&Collective::counter_bytes);
  status->message = Stage(buffers, results, true, stream).run(configuration);
} catch (const std::exception& error) {
  status->message = error.what();
}

extern "C" void hvdtf_xla_post_on_cpu(void*, const void** operands, const char* text, size_t bytes,
                                      XlaCustomCallStatus* status) try {
  Stage(operands, nullptr, false, nullptr).post(Configuration({text, bytes}));
} catch (const std::exception& error) {
  status->message = error.what();
}

// A copy would need device memory, all of which TensorFlow holds. So the stage does all the work.
extern "C" void hvdtf_xla_post_on_gpu(void*, void**, const char*, size_t, XlaCustomCallStatus*) {}

// Saved models hold these names.
XLA_REGISTER_CUSTOM_CALL_TARGET_WITH_SYM("hvd_tf_post", hvdtf_xla_post_on_cpu, "Host");
XLA_REGISTER_CUSTOM_CALL_TARGET_WITH_SYM("hvd_tf_post", hvdtf_xla_post_on_gpu, "CUDA");
XLA_REGISTER_CUSTOM_CALL_TARGET_WITH_SYM("hvd_tf_stage", hvdtf_xla_on_cpu, "Host");
XLA_REGISTER_CUSTOM_CALL_TARGET_WITH_SYM("hvd_tf_stage", hvdtf_xla_on_gpu, "CUDA");
