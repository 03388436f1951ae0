#include "util/error.h"

#include <cstdio>

namespace hvdtf {

std::string printable(const std::string& raw, size_t most_bytes) {
  std::string result;
  for (unsigned char c : raw) {
    bool starts_a_character = (c & 0xc0) != 0x80;
    if (result.size() >= most_bytes && starts_a_character) return result + "...";
    if (c >= 0x20 && c != 0x7f) {
      result += static_cast<char>(c);
    } else {
      char escape[5];
      std::snprintf(escape, sizeof escape, "\\x%02x", c);
      result += escape;
    }
  }
  return result;
}

std::string quote(const std::string& raw) { return "'" + printable(raw) + "'"; }

void announce(const std::string& message) {
  std::fputs(("hvd_tf: " + message + "\n").c_str(), stderr);
}

}  // namespace hvdtf
