#include "point_to_point/shm_link.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "util/error.h"

namespace hvdtf {

// Sized for the cache, and shrunk on large hosts to keep all inboxes within 8 MiB.
size_t ShmLink::slots_per_inbox(int ranks_here) {
  return std::clamp<size_t>((8 << 20) / sizeof(Slot) / ranks_here, 1, 16);
}

size_t ShmLink::bytes(int ranks_here) {
  return ranks_here * (sizeof(Inbox) + slots_per_inbox(ranks_here) * sizeof(Slot));
}

ShmLink::ShmLink(const Topology& topology, int descriptor, size_t offset)
    : topology_(topology), slot_count_(slots_per_inbox(topology.local_size)) {
  const bool is_alone = descriptor < 0;
  memory_ = mmap(nullptr, bytes(topology.local_size), PROT_READ | PROT_WRITE,
                 MAP_SHARED | (is_alone ? MAP_ANONYMOUS : 0), descriptor, is_alone ? 0 : offset);
  if (memory_ == MAP_FAILED) {
    throw Error(HVDTF_EXHAUSTED, "cannot map the inboxes of this host: ", std::strerror(errno));
  }
}

ShmLink::~ShmLink() { munmap(memory_, bytes(topology_.local_size)); }

ShmLink::Inbox& ShmLink::inbox(int local_rank) const {
  return static_cast<Inbox*>(memory_)[local_rank];
}

ShmLink::Slot& ShmLink::slot(int local_rank, uint64_t position) const {
  auto* slots = reinterpret_cast<Slot*>(static_cast<Inbox*>(memory_) + topology_.local_size);
  return slots[local_rank * slot_count_ + position % slot_count_];
}

bool ShmLink::send(int rank, const Packet& packet, std::string_view head, std::string_view tail) {
  const int local_rank = topology_.local_rank_of[rank];
  Inbox& theirs = inbox(local_rank);
  uint64_t position = theirs.claimed;
  do {
    if (slot(local_rank, position).turn < free_turn(position)) {
      theirs.notify();  // it may be full of offers that woke nobody
      return false;
    }
  } while (!theirs.claimed.compare_exchange_weak(position, position + 1));
  Slot& claimed = slot(local_rank, position);
  packet.write(head, tail, &claimed.packet);
  ++claimed.turn;
  if (packet.kind != Packet::kOffer || theirs.is_listening) theirs.notify();
  return true;
}

bool ShmLink::has_packets() const {
  const uint64_t position = read_;
  return slot(topology_.local_rank, position).turn == free_turn(position) + 1;
}

bool ShmLink::receive(const Reader& read) {
  size_t count = 0;
  for (; count < slot_count_ && has_packets(); ++count, ++read_) {
    Slot& next = slot(topology_.local_rank, read_);
    read(next.packet);
    ++next.turn;
  }
  return count > 0;
}

}  // namespace hvdtf
