#pragma once

#include <atomic>
#include <cstring>
#include <string>

#include "util/error.h"

namespace hvdtf {

// The first fatal error on a host. It lives in shared memory, and every wait checks it, so
// raising it cancels whatever the host's ranks are waiting for.
class Fault {
 public:
  void raise(const std::string& message) {
    if (claimed_.exchange(true)) return;
    message.copy(message_, sizeof message_ - 1);
    raised_ = true;
  }
  bool raised() const { return raised_; }
  const char* message() const { return message_; }
  void check() const {
    if (raised_) throw Error(HVDTF_ENDED, message_);
  }

 private:
  std::atomic<bool> claimed_;  // elects the one writer of message_
  std::atomic<bool> raised_;   // publishes message_
  char message_[1024];
};

}  // namespace hvdtf
