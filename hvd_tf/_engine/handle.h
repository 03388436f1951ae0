#pragma once

#include <atomic>
#include <string>

#include "base/bell.h"
#include "hvdtf.h"

// A request whose outcome is kept for its caller. Python would need its lock to be called back.
struct hvdtf_handle {
  explicit hvdtf_handle(const hvdtf_request& given) : request(given), caller(given) {
    request.context = this;
    request.allocate = [](void* self, size_t index, int64_t rows, int64_t first, size_t bytes) {
      const hvdtf_request& caller = static_cast<hvdtf_handle*>(self)->caller;
      return caller.allocate(caller.context, index, rows, first, bytes);
    };
    request.is_cancelled = nullptr;
    request.done = [](void* context, int status, const char* message) {
      auto* self = static_cast<hvdtf_handle*>(context);
      self->message = message;
      self->status = status;
      self->bell.ring();
      self->release();
    };
  }

  void release() {
    if (--owners == 0) delete this;
  }

  hvdtf_request request;
  const hvdtf_request caller;
  std::string message;
  std::atomic<int> status{-1};  // publishes the message and the outputs
  std::atomic<int> owners{2};   // the caller and the engine; orders their uses before the delete
  hvdtf::Bell bell{};
};
