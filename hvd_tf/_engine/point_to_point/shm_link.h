#pragma once

#include <atomic>

#include "point_to_point/link.h"
#include "util/futex_event.h"
#include "util/topology.h"

namespace hvdtf {

// Within a host. Each rank has an inbox in shared memory: a ring of slots that any rank may fill.
class ShmLink final : public Link {
 public:
  // Valid when zeroed.
  struct Inbox {
    // Wakes the owner's thread, unless one of its threads is making progress anyway.
    void notify() {
      if (!is_held) event.notify();
    }

    FutexEvent event;
    // The owner's progress lock, which orders its state between holders. A holder checks for work
    // after it unlocks.
    alignas(64) std::atomic<bool> is_held;
    // Whether the owner has requests. It is set before the owner next reads its slots, so an offer
    // that finds it clear need wake nobody.
    std::atomic<bool> is_listening;
    // Counts the slots that writers have claimed. It orders nothing: their turns do.
    alignas(64) std::atomic<uint64_t> claimed;
  };

  static size_t bytes(int ranks_here);

  // Maps that many bytes of the file, from the offset on. A rank that is alone passes -1.
  ShmLink(const Topology& topology, int descriptor, size_t offset);
  ShmLink(const ShmLink&) = delete;
  ~ShmLink();

  size_t most_body_bytes() const override { return sizeof(Slot::body); }
  bool send(int rank, const Packet& packet, std::string_view head, std::string_view tail) override;
  bool receive(const Reader& read) override;

  // Any thread may call these two.
  Inbox& own_inbox() const { return inbox(topology_.local_rank); }
  bool has_packets() const;

 private:
  struct alignas(64) Slot {
    // Twice the ring's lap while the slot is free, and one more while it holds a packet. It
    // orders the rest of the slot between its writer and its reader.
    std::atomic<uint64_t> turn;
    Packet packet;
    char body[(32 << 10) - sizeof(turn) - sizeof(packet)];
  };

  static size_t slots_per_inbox(int ranks_here);
  Inbox& inbox(int local_rank) const;
  Slot& slot(int local_rank, uint64_t position) const;
  uint64_t free_turn(uint64_t position) const { return position / slot_count_ * 2; }

  const Topology& topology_;
  const size_t slot_count_;
  void* memory_;                   // every inbox, then every slot
  std::atomic<uint64_t> read_{0};  // others read it to see whether there is work; orders nothing
};

}  // namespace hvdtf
