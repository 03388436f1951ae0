// Keeps two v1 graphs that hold the same key from being summed with each other.
//
// ops/graph_identity.py numbers such graphs in the order in which they are built. The numbers
// cannot simply be part of the key, because one rank may build an extra graph, for evaluation say.
// So they become labels, on which the ranks must agree, and only where the order of the runs is in
// doubt. A program that runs its graphs one after another, from one thread, sends no label.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "hvdtf.h"

namespace hvdtf_shim {

const std::thread::id kLoadingThread = std::this_thread::get_id();

class GraphIdentity {
 public:
  // Call it from the kernel's constructor. TensorFlow runs that on the thread that called
  // Session.run, except for an op inside a function. Number 0 is never checked.
  void init(const std::string& key, int process_set, int number, bool in_function) {
    if (number == 0) return;
    id_ = {key, process_set};
    number_ = number;
    is_on_other_thread_ = !in_function && std::this_thread::get_id() != kLoadingThread;
    std::lock_guard<std::mutex> lock(table().mutex);
    history_ = &table().histories[id_];
    ++history_->kernels;
  }

  ~GraphIdentity() {
    if (!history_) return;
    std::lock_guard<std::mutex> lock(table().mutex);
    if (--history_->kernels == 0) table().histories.erase(id_);
  }

  // Records a run, and returns its labels.
  std::vector<std::string> labels() {
    std::vector<std::string> result;
    if (!history_) return result;
    auto add = [&](const std::string& fact) {
      result.push_back(fact + "; give each graph its own name=");
    };
    if (is_on_other_thread_ && number_ > 1) {
      add("graph " + std::to_string(number_) + " of those that use this key");
    }
    if (history_->newest == number_ && !table().has_unordered) return result;

    std::lock_guard<std::mutex> lock(table().mutex);
    std::set<int>& run = history_->graphs_run;
    auto later = std::distance(run.insert(number_).first, run.end()) - 1;
    history_->newest = *run.rbegin();
    if (later > 0) add("a graph older than " + std::to_string(later) + " that ran this key");
    if (table().unordered.count({id_, number_})) {
      // No two ranks have the same rank, so this label fails the op on all of them.
      add("graphs that two threads built with this key on rank " +
          std::to_string(hvdtf_query("rank", 0)));
    }
    return result;
  }

  // This graph's number came from a race between threads, so it means nothing to other ranks.
  static void mark_unordered(const std::string& key, int process_set, int number) {
    std::lock_guard<std::mutex> lock(table().mutex);
    table().unordered.insert({{key, process_set}, number});
    table().has_unordered = true;
  }

 private:
  using Id = std::pair<std::string, int>;  // a key and a process set
  // Kept while any kernel has the key.
  struct History {
    int kernels = 0;
    std::set<int> graphs_run;
    std::atomic<int> newest{0};  // of graphs_run. Orders nothing; it only spares the lock
  };
  struct Table {
    std::mutex mutex;
    std::map<Id, History> histories;
    std::set<std::pair<Id, int>> unordered;
    std::atomic<bool> has_unordered{false};  // likewise
  };

  static Table& table() {
    static Table* table = new Table;
    return *table;
  }

  Id id_;
  int number_ = 0;
  bool is_on_other_thread_ = false;
  History* history_ = nullptr;
};

}  // namespace hvdtf_shim

extern "C" void hvdtf_shim_mark_unordered(const char* key, int bytes, int process_set, int number) {
  hvdtf_shim::GraphIdentity::mark_unordered(std::string(key, bytes), process_set, number);
}
