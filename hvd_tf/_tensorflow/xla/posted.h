// An allreduce that has left before its stage. It works on a copy of its input, since XLA may move
// or reuse a buffer between two calls.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "hvdtf.h"

namespace hvdtf_xla {

class Posted {
 public:
  using Listener = std::function<void(int status, const char* message)>;

  // Without memory for the copy, it leaves the request to the stage.
  static void start(hvdtf_request request) {
    const std::string key(request.key, request.key_bytes);
    // A run that failed between a post and its stage has left this one behind.
    if (std::shared_ptr<Posted> orphan = take(request.process_set, key)) orphan->abandon();

    auto posted = std::make_shared<Posted>();
    std::vector<hvdtf_tensor> tensors(request.tensors, request.tensors + request.tensor_count);
    for (hvdtf_tensor& tensor : tensors) {
      Copy copy{{hvdtf_pool_take(tensor.bytes), hvdtf_pool_return}, tensor.bytes};
      if (!copy.memory) return;
      tensor.input = tensor.output = std::memcpy(copy.memory.get(), tensor.input, tensor.bytes);
      posted->copies_.push_back(std::move(copy));
    }
    {
      std::lock_guard<std::mutex> lock(table().mutex);
      table().by_key[{request.process_set, key}] = posted;
    }
    request.tensors = tensors.data();
    request.context = new std::shared_ptr<Posted>(posted);  // `done` takes it back
    request.is_cancelled = [](void* self) -> int {
      return (*static_cast<std::shared_ptr<Posted>*>(self))->is_cancelled_;
    };
    request.done = [](void* self, int status, const char* message) {
      std::unique_ptr<std::shared_ptr<Posted>> owner(static_cast<std::shared_ptr<Posted>*>(self));
      (*owner)->finish(status, message);
    };
    hvdtf_submit(&request);
  }

  // Null if nothing has been posted under this key.
  static std::shared_ptr<Posted> take(int process_set, const std::string& key) {
    std::lock_guard<std::mutex> lock(table().mutex);
    auto entry = table().by_key.extract({process_set, key});
    return entry ? std::move(entry.mapped()) : nullptr;
  }

  // Calls it once: at once if the allreduce has ended, and otherwise from the engine.
  void when_done(Listener listener) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (status_) return listener(*status_, message_.c_str());
    listener_ = std::move(listener);
  }

  // hvdtf_notice_cancellation must follow.
  void cancel() { is_cancelled_ = true; }

  void copy_to(void* const* results) const {
    for (const Copy& copy : copies_) std::memcpy(*results++, copy.memory.get(), copy.bytes);
  }

 private:
  struct Copy {
    std::unique_ptr<void, void (*)(void*)> memory;
    size_t bytes;
  };
  struct Table {
    std::mutex mutex;
    std::map<std::pair<int, std::string>, std::shared_ptr<Posted>> by_key;
  };

  static Table& table() {
    static Table* table = new Table;  // never destroyed: the engine may outlive static objects
    return *table;
  }

  void finish(int status, const char* message) {
    std::lock_guard<std::mutex> lock(mutex_);
    status_ = status;
    if (status != HVDTF_OK) message_ = message;
    if (listener_) listener_(status, message);
    ended_.notify_all();
  }

  void abandon() {
    cancel();
    hvdtf_notice_cancellation();
    std::unique_lock<std::mutex> lock(mutex_);
    ended_.wait(lock, [&] { return status_.has_value(); });
  }

  std::vector<Copy> copies_;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::optional<int> status_;
  std::string message_;
  Listener listener_;
  // Stored before hvdtf_notice_cancellation, which makes the engine read it.
  std::atomic<bool> is_cancelled_{false};
};

}  // namespace hvdtf_xla
