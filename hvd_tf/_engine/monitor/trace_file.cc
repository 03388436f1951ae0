#include "monitor/trace_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "util/error.h"

namespace hvdtf {

TraceFile::TraceFile(int descriptor) : descriptor_(descriptor) {
  append("[\n{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":0,\"args\":{\"name\":\"hvd_tf\"}}");
}

TraceFile::~TraceFile() { close(descriptor_); }

void TraceFile::append(const std::string& events) {
  if (events.empty() || has_failed_) return;
  const std::string closed = events + "\n]\n";
  for (size_t at = 0; at < closed.size();) {
    const ssize_t written = pwrite(descriptor_, &closed[at], closed.size() - at, end_ + at);
    if (written < 0) {
      has_failed_ = true;
      return announce(text("the timeline ends here, and the job goes on: ", std::strerror(errno)));
    }
    at += written;
  }
  end_ += events.size();
}

}  // namespace hvdtf
