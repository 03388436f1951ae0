#pragma once

#include <atomic>
#include <string>

#include "hvdtf.h"
#include "util/futex_event.h"

// A request whose outcome is kept until its caller asks, since calling Python back needs the GIL.
struct hvdtf_handle {
  hvdtf_handle(const hvdtf_request& given, hvdtf_allocator allocator)
      : request(given), allocator(allocator), caller(given.context) {
    request.context = this;
    request.allocate = [](void* context, size_t index, int64_t rows, int64_t first_row, size_t) {
      auto* self = static_cast<hvdtf_handle*>(context);
      void* output = nullptr;
      self->allocator(self->caller, index, rows, first_row, &output);
      return output;
    };
    request.is_cancelled = [](void* self) -> int {
      return static_cast<hvdtf_handle*>(self)->is_cancelled;
    };
    request.is_awaited = [](void* self) -> int {
      return static_cast<hvdtf_handle*>(self)->has_waited;
    };
    request.done = [](void* context, int status, const char* message) {
      auto* self = static_cast<hvdtf_handle*>(context);
      self->message = message;
      self->status = status;
      self->event.notify();
      self->release();
    };
  }

  void release() {
    if (--owners == 0) delete this;
  }

  hvdtf_request request;
  const hvdtf_allocator allocator;
  void* const caller;
  std::atomic<bool> is_cancelled{false};  // see Engine::has_cancellations_
  std::string message;
  std::atomic<bool> has_waited{false};  // orders nothing
  std::atomic<int> status{-1};          // publishes the message and the outputs
  std::atomic<int> owners{2};  // the caller and the engine; orders their uses before the delete
  hvdtf::FutexEvent event{};
};
