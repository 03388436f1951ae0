// Lists of texts as one string of bytes, for the rare messages that carry more than numbers.
#pragma once

#include <cstring>
#include <string>
#include <vector>

namespace hvdtf {

using Texts = std::vector<std::string>;

template <class Value>
void append_bytes(std::string& packed, const Value& value) {
  packed.append(reinterpret_cast<const char*>(&value), sizeof value);
}

inline std::string pack(const Texts& texts) {
  std::string packed;
  for (const std::string& item : texts) {
    append_bytes(packed, item.size());
    packed += item;
  }
  return packed;
}

inline Texts unpack(const std::string& packed) {
  Texts texts;
  for (size_t at = 0, size = 0; at + sizeof size <= packed.size(); at += sizeof size + size) {
    std::memcpy(&size, &packed[at], sizeof size);
    texts.push_back(packed.substr(at + sizeof size, size));
  }
  return texts;
}

}  // namespace hvdtf
