#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "hvdtf.h"
#include "util/serialization.h"

namespace hvdtf {

// What one rank is waiting for.
struct Status {
  struct Wait {
    hvdtf_kind kind;
    std::string name;
    std::string origin;
    int set;
    int peer;  // of a send or receive, or else 0
  };
  struct Times {
    double waited = 0;   // for its oldest request
    double stuck = 0;    // the part of that since anything last moved
    double leaving = 0;  // in shutdown, or at its exit
  };

  double longest() const { return std::max(times.waited, times.leaving); }

  std::string encode() const {
    Texts texts(1);
    append_bytes(texts[0], times);
    for (const Wait& wait : waits) {
      texts.insert(texts.end(), {std::to_string(wait.kind), wait.name, wait.origin,
                                 std::to_string(wait.set), std::to_string(wait.peer)});
    }
    return pack(texts);
  }

  static Status decode(const std::string& encoded) {
    Texts texts = unpack(encoded);
    Status status;
    std::memcpy(&status.times, texts[0].data(), sizeof(Times));
    for (size_t i = 1; i + 4 < texts.size(); i += 5) {
      status.waits.push_back({static_cast<hvdtf_kind>(std::stoi(texts[i])), texts[i + 1],
                              texts[i + 2], std::stoi(texts[i + 3]), std::stoi(texts[i + 4])});
    }
    return status;
  }

  Times times;
  std::vector<Wait> waits;  // oldest first
};

}  // namespace hvdtf
