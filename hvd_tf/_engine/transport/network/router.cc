#include "transport/network/router.h"

namespace hvdtf {
namespace {

// With many hosts, slices shrink so that each host owns one within this many bytes.
constexpr size_t kRotationBytes = 2 << 20;
// Below this, a message costs more than its bytes.
constexpr size_t kSmallestSlice = 2 << 10;
// Sending this many bytes more is quicker than a second hop.
constexpr size_t kSpareBytes = 128 << 10;
constexpr int kMostDirectHosts = 16;

}  // namespace

size_t Router::rotation_bytes() const {
  return std::min(kRotationBytes, topology_.host_count() * Transfers::kMessageBytes);
}

bool Router::is_small(size_t bytes) const {
  const int hosts = topology_.host_count();
  return hosts <= kMostDirectHosts && bytes * (hosts - 2) <= kSpareBytes;
}

int Router::slice_count(size_t bytes, size_t total_bytes, int owners) const {
  const size_t share = std::min(total_bytes, kRotationBytes) / owners;
  const size_t slice = std::clamp(share, kSmallestSlice, Transfers::kMessageBytes);
  return static_cast<int>(std::min<size_t>((bytes + slice - 1) / slice, owners));
}

template <class Visit>
void Router::for_each_host(const Chunk& chunk, Visit visit) const {
  for (size_t i = 0; i < chunk.sections.size();) {
    const int host = topology_.host_of[chunk.sections[i].rank];
    Range range = chunk.sections[i].place;
    while (++i < chunk.sections.size() && topology_.host_of[chunk.sections[i].rank] == host) {
      range.end = chunk.sections[i].place.end;
    }
    visit(host, range);
  }
}

void Router::route_allreduce(const Chunk& chunk, size_t total_bytes, std::vector<Route>& routes) {
  if (is_small(total_bytes)) {
    return routes.push_back({chunk.all(), Route::kEveryHost, Route::kEveryHost, false});
  }
  const int hosts = topology_.host_count();
  const int count = slice_count(chunk.bytes, total_bytes, hosts);
  for (int part = 0; part < count; ++part) {
    const int owner = static_cast<int>(next_owner_++ % hosts);
    routes.push_back({chunk.all().slice(part, count), Route::kEveryHost, owner, true});
  }
}

void Router::route_reducescatter(const Chunk& chunk, std::vector<Route>& routes) const {
  for_each_host(chunk, [&](int host, Range range) {
    routes.push_back({range, Route::kEveryHost, host, false});
  });
}

bool Router::should_forward(const Broadcasts& broadcasts) const {
  std::vector<size_t> by_host(topology_.host_count());
  size_t total = 0;
  for (const Broadcast& each : broadcasts) {
    by_host[topology_.host_of[each.root]] += each.bytes;
    total += each.bytes;
  }
  // With forwarding, no host sends more than the total.
  const size_t most = *std::max_element(by_host.begin(), by_host.end());
  return most * (topology_.host_count() - 1) > total + kSpareBytes;
}

void Router::route_broadcast(const Chunk& chunk, size_t total_bytes, bool forwards,
                             std::vector<Route>& routes) {
  const int hosts = topology_.host_count();
  for_each_host(chunk, [&](int source, Range range) {
    if (!forwards) return routes.push_back({range, source, Route::kEveryHost, false});
    const int count = slice_count(range.size(), total_bytes, hosts - 1);
    for (int part = 0; part < count; ++part) {
      const int owner = static_cast<int>((source + 1 + next_owner_++ % (hosts - 1)) % hosts);
      routes.push_back({range.slice(part, count), source, owner, true});
    }
  });
}

}  // namespace hvdtf
