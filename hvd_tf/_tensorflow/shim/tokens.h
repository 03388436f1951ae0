// Lets a kernel know which others exist. A session makes kernels only for what it runs, and before
// it runs any of them.
#pragma once

#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace hvdtf_shim {

// The tokens that one kernel holds.
class Tokens {
 public:
  Tokens() = default;
  Tokens(const Tokens&) = delete;

  ~Tokens() {
    std::lock_guard<std::mutex> lock(table().mutex);
    for (auto each : held_) table().tokens.erase(each);
  }

  void hold(const std::string& token) {
    std::lock_guard<std::mutex> lock(table().mutex);
    held_.push_back(table().tokens.insert(token));
  }

  // How many kernels of this process hold it.
  static int count(const std::string& token) {
    std::lock_guard<std::mutex> lock(table().mutex);
    return table().tokens.count(token);
  }

 private:
  struct Table {
    std::mutex mutex;
    std::multiset<std::string> tokens;
  };
  static Table& table() {
    static Table* table = new Table;
    return *table;
  }

  std::vector<std::multiset<std::string>::iterator> held_;
};

}  // namespace hvdtf_shim
