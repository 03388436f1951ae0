#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "request/request.h"

namespace hvdtf {

// Consumes the start of the text.
template <class Value>
Value take(std::string_view& encoded) {
  Value value;
  std::memcpy(&value, encoded.data(), sizeof value);
  encoded.remove_prefix(sizeof value);
  return value;
}

// What a send and a receive must have in common to match: the set, the name and `reply_to`.
using MessageKey = std::tuple<int, std::string, int64_t>;

inline MessageKey message_key(const Request& request) {
  return {request.set, request.name, request.reply_to};
}

// All that a receiver is told about a message before it accepts it.
struct Envelope {
  static std::string encode(const Request& send, const std::string& gpu_facts = "");
  // Consumes the start of the text.
  static Envelope decode(std::string_view& encoded);

  // Why this receive cannot take the message from that rank, if it cannot.
  std::optional<std::string> disagreement(const Request& receive, int sender, int receiver) const;

  MessageKey key;
  Dtype dtype;
  std::vector<int64_t> shape;
  uint64_t bytes;
  std::string gpu_facts;  // the sender's, or empty if the tensor is in host memory
};

}  // namespace hvdtf
