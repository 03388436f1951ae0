#include "move/crossing.h"

namespace hvdtf {
namespace {
// Below this, a message's cost is its latency.
constexpr size_t kSmallestSlice = 16 << 10;
}  // namespace

void Crossing::choose_owners(char* chunk, size_t bytes, uint64_t turn) {
  size_t hosts = topology_.host_count();
  chunk_ = chunk;
  bytes_ = bytes;
  bool direct = hosts == 2 || (hosts <= 4 && bytes <= kSmallestSlice);
  owners_ = direct ? 0 : static_cast<int>(std::clamp<size_t>(bytes / kSmallestSlice, 1, hosts));
  first_owner_ = static_cast<int>(turn * owners_ % hosts);
}

Range Crossing::slice(int host) const {
  if (owners_ == 0) return {0, bytes_};
  int part = (host + topology_.host_count() - first_owner_) % topology_.host_count();
  return part < owners_ ? slice_of(bytes_, part, owners_) : Range{0, 0};
}

void Crossing::start_reduction(char* chunk, size_t bytes, uint64_t turn) {
  choose_owners(chunk, bytes, turn);
  size_t own_bytes = own_slice().size();
  versions_.resize(std::max(versions_.size(), own_bytes * topology_.host_count()));
  for (int host = 0; host < topology_.host_count(); ++host) {
    if (host == topology_.host) continue;
    transfers_.receive(versions_.data() + host * own_bytes, own_bytes, host, Transfers::kToOwner);
    transfers_.send(chunk + slice(host).begin, slice(host).size(), host, Transfers::kToOwner);
  }
}

void Crossing::start_copy(char* chunk, size_t bytes, uint64_t turn,
                          const std::vector<Range>& filled) {
  choose_owners(chunk, bytes, turn);
  for (int host = 0; host < topology_.host_count(); ++host) {
    if (host == topology_.host) continue;
    Range in = filled[host].within(own_slice()), out = filled[topology_.host].within(slice(host));
    transfers_.receive(chunk + in.begin, in.size(), host, Transfers::kToOwner);
    transfers_.send(chunk + out.begin, out.size(), host, Transfers::kToOwner);
  }
}

const char* Crossing::version(int host, size_t offset) const {
  if (host == topology_.host) return chunk_ + offset;
  return versions_.data() + host * own_slice().size() + (offset - own_slice().begin);
}

void Crossing::hand_out() {
  if (owners_ == 0) return;
  for (int host = 0; host < topology_.host_count(); ++host) {
    if (host == topology_.host) continue;
    transfers_.receive(chunk_ + slice(host).begin, slice(host).size(), host, Transfers::kFromOwner);
    transfers_.send(chunk_ + own_slice().begin, own_slice().size(), host, Transfers::kFromOwner);
  }
}

}  // namespace hvdtf
