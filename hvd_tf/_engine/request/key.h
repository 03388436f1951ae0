#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <tuple>

namespace hvdtf {

// A key's text, hashed to 128 bits, so that no table of names need be kept or agreed on.
struct Key {
  static Key of(const std::string& name) {
    std::hash<std::string_view> hash;
    // With the terminator, the same text has an unrelated second hash.
    return {hash(name), hash({name.c_str(), name.size() + 1})};
  }
  bool operator==(const Key& other) const { return high == other.high && low == other.low; }
  bool operator<(const Key& other) const {
    return std::tie(high, low) < std::tie(other.high, other.low);
  }

  uint64_t high;
  uint64_t low;
};

constexpr Key kJoinKey{0, 1};

struct KeyHash {
  size_t operator()(const Key& key) const { return key.low; }
};

// A key that several ranks have asked for, and the hash of what they said about it.
struct Match {
  static constexpr uint64_t kDisagreed = 0;
  // Bits that no hash has.
  static constexpr uint64_t kAbsences = 1;  // some ranks did not ask, because they have joined
  static constexpr uint64_t kEager = 2;     // the leader has every rank's inputs; set at the commit
  static constexpr uint64_t kFlags = kAbsences | kEager;

  bool is_agreed() const { return (signature & ~kFlags) != kDisagreed; }
  bool has_absences() const { return signature & kAbsences; }
  bool is_eager() const { return signature & kEager; }
  void merge(const Match& other) {
    uint64_t both = signature | other.signature;
    signature = (signature ^ other.signature) <= kAbsences ? both : both & kAbsences;
  }

  Key key;
  uint64_t signature;
};

}  // namespace hvdtf
