#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "hvdtf.h"

namespace hvdtf {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// An exception whose status and message reach the user.
struct Error : std::runtime_error {
  template <class... Parts>
  explicit Error(hvdtf_status status, const Parts&... parts)
      : std::runtime_error(text(parts...)), status(status) {}

  hvdtf_status status;
};

// For an algorithm's invariants. A broken one ends the job with a message, and not with wrong sums.
inline void ensure(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(text("a bug in hvd_tf: it is not true that ", invariant));
}

// Escapes control characters, so that a user's text cannot forge a line or drive a terminal.
std::string printable(const std::string& raw, size_t most_bytes = 200);
std::string quote(const std::string& raw);

// Writes to standard error in one piece.
void announce(const std::string& message);

}  // namespace hvdtf
