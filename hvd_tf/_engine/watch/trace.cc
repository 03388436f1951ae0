#include "watch/trace.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "base/error.h"

namespace hvdtf {
namespace {

// Past this, tensors are announced again, so that ever new names take no more memory.
constexpr size_t kMostTitles = 100'000;

std::string json(const std::string& raw) {
  std::string result = "\"";
  for (unsigned char byte : raw) {
    if (byte == '"' || byte == '\\') result += '\\';
    if (byte >= ' ') {
      result += byte;
      continue;
    }
    char escape[8];
    std::snprintf(escape, sizeof escape, "\\u%04x", byte);
    result += escape;
  }
  return result + '"';
}

// From integers, since a locale could change the decimal point of a float.
std::string micros(Duration time) {
  const long long nanos = std::max<long long>(0, time.count());
  char digits[32];
  std::snprintf(digits, sizeof digits, "%lld.%03lld", nanos / 1000, nanos % 1000);
  return digits;
}

}  // namespace

std::string TraceEvents::place(const std::string& title, const Recorder::Note& note,
                               std::string& events) {
  if (rows_.size() > kMostTitles) rows_.clear();
  auto& rows = rows_[title];
  size_t row = 0;
  while (row < rows.size() && rows[row] > note.called) ++row;
  const std::string ids = "\"pid\":" + std::to_string(Key::of(title).low % INT32_MAX + 1) +
                          ",\"tid\":" + std::to_string(row * topology_.size + topology_.rank + 1);
  if (row == rows.size()) {
    rows.emplace_back();
    auto announce = [&](const char* what, const std::string& name) {
      events += ",\n{\"ph\":\"M\",\"name\":\"" + std::string(what) + "\"," + ids +
                ",\"args\":{\"name\":" + json(name) + "}}";
    };
    announce("process_name", title);
    announce("thread_name", topology_.describe(topology_.rank));
  }
  rows[row] = note.finished;
  return ids;
}

std::string TraceEvents::format(const std::vector<Recorder::Note>& notes) {
  std::string events;
  for (const Recorder::Note& note : notes) {
    const std::string title = note.name.rfind("<unnamed call", 0) ? note.name : "<unnamed calls>";
    const std::string ids = place(title, note, events);
    std::string kind = kind_name(note.kind);
    for (char& letter : kind) letter += 'A' - 'a';
    auto open = [&](const char* phase, const std::string& name, Clock::time_point time) {
      events += ",\n{\"ph\":\"" + std::string(phase) + "\",\"name\":\"" + name + "\"," + ids +
                ",\"ts\":" + micros(time - zero_);
    };
    const std::string waited = micros(note.started - note.called);
    open("X", "NEGOTIATE_" + kind, note.called);
    events += ",\"dur\":" + waited + "}";
    open("X", kind, note.started);
    events +=
        ",\"dur\":" + micros(note.finished - note.started) +
        ",\"args\":{\"tensor\":" + json(title) + ",\"rank\":" + std::to_string(topology_.rank) +
        ",\"set\":" + std::to_string(note.set) + ",\"number\":" + std::to_string(note.number) +
        ",\"bytes\":" + std::to_string(note.bytes) + ",\"waited\":" + waited + "}}";
    if (marks_batches_ && std::exchange(last_batch_, note.started) != note.started) {
      open("i", "CYCLE_START", note.started);
      events += ",\"s\":\"g\"}";
    }
  }
  return events;
}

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
