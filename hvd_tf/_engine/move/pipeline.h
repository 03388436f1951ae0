#pragma once

#include <array>
#include <deque>

#include "move/crossing.h"
#include "move/host.h"

namespace hvdtf {

// Moves a stream of chunks through the host's buffers and across the network, with several
// chunks in different stages at once, so that copying and the network overlap.
class Pipeline {
 public:
  Pipeline(const Channel& channel, Host& host)
      : topology(channel.topology), host(host), direct(channel), scratch(host.chunk_bytes()) {
    for (int i = 0; i < Host::kNetworkSteps; ++i) {
      crossings_.emplace_back(channel, host.board().fault);
    }
  }

  // A collective provides a Chunk type and these stages, where `result` is a buffer of the host:
  //   bool cut(Chunk&)                       plan the next chunk, if any is left
  //   publish(Chunk&, step)                  with kPublishes: write to this rank's slot
  //   build(Chunk&, step, result)            write this rank's part of the host's result
  //   start(Chunk&, Crossing&, result, turn) leader: send to the owners
  //   merge(Chunk&, Crossing&, result)       leader: combine the slice that it owns
  //   collect(Chunk&, result)                copy out
  template <class Collective>
  void run(Collective& collective) {
    const bool has_network = topology.host_count() > 1;
    const int64_t build_age = Collective::kPublishes ? 1 : 0;
    const int64_t collect_age = build_age + 1 + (has_network ? Host::kNetworkSteps : 0);
    std::array<typename Collective::Chunk, Host::kNetworkSteps + 3> ring;
    const uint64_t first_step = host.step();

    int64_t count = 0;
    for (int64_t now = 0;; ++now) {
      if (count == now && collective.cut(ring[now % ring.size()])) ++count;
      if (count == 0) return;
      auto at_age = [&](int64_t age, auto stage) {
        int64_t index = now - age;
        if (index < 0 || index >= count) return;
        stage(ring[index % ring.size()], host.result(first_step + index + build_age),
              crossings_[index % crossings_.size()]);
      };

      if (has_network && topology.is_leader()) {
        at_age(build_age + 1, [&](auto& chunk, char* result, Crossing& crossing) {
          collective.start(chunk, crossing, result, turn_++);
        });
      }
      if constexpr (Collective::kPublishes) {
        at_age(0, [&](auto& chunk, char*, Crossing&) { collective.publish(chunk, host.step()); });
      }
      at_age(build_age, [&](auto& chunk, char* result, Crossing&) {
        collective.build(chunk, host.step() - build_age, result);
      });
      at_age(collect_age,
             [&](auto& chunk, char* result, Crossing&) { collective.collect(chunk, result); });
      if (now - collect_age == count - 1) return;
      if (has_network && topology.is_leader()) {
        at_age(build_age + 2, [&](auto& chunk, char* result, Crossing& crossing) {
          crossing.wait();
          collective.merge(chunk, crossing, result);
          crossing.hand_out();
        });
        at_age(build_age + 3, [&](auto&, char*, Crossing& crossing) { crossing.wait(); });
      }
      host.finish_step();
    }
  }

  const Topology& topology;
  Host& host;
  Transfers direct;           // for what crosses the network without a leader
  std::vector<char> scratch;  // a chunk that only this rank touches
  // The ranks that have joined, and so bring nothing to the current batch. Ascending.
  std::vector<int> absent;
  bool is_absent(int rank) const { return std::binary_search(absent.begin(), absent.end(), rank); }

 private:
  std::deque<Crossing> crossings_;
  uint64_t turn_ = 0;
};

}  // namespace hvdtf
