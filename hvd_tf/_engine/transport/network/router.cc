#include "transport/network/router.h"

#include "carrier/transfers.h"

namespace hvdtf {
namespace {

constexpr int kEveryHost = Route::kEveryHost;
// Below this, a message costs more than its bytes.
constexpr size_t kSmallestSlice = 2 << 10;
// Sending this many bytes more is quicker than one more hop.
constexpr size_t kSpareBytes = 128 << 10;

}  // namespace

size_t Router::rotation_bytes() const { return grid_.radix(0) * Transfers::kMessageBytes; }

// In one row, a chunk has room for all hosts. Among more, a host's sections fill a message.
size_t Router::smallest_section() const {
  const size_t share = Transfers::kMessageBytes / topology_.largest_host / 16 * 16;
  return std::max(Chunker::kSmallestSection, grid_.levels() == 1 ? 0 : share);
}

// Swapping saves a hop at each level, but sends the bytes to every peer.
bool Router::is_small(size_t bytes) const {
  return bytes * (grid_.peers() - 1) <= kSpareBytes * grid_.levels();
}

int Router::slice_count(size_t bytes, size_t total_bytes, int columns) const {
  const size_t slice = std::clamp(total_bytes / columns, kSmallestSlice, Transfers::kMessageBytes);
  return static_cast<int>(std::min<size_t>((bytes + slice - 1) / slice, columns));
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
    return routes.push_back({chunk.all(), kEveryHost, kEveryHost, kEveryHost});
  }
  const int count = slice_count(chunk.bytes, total_bytes, grid_.radix(0));
  for (int part = 0; part < count; ++part) {
    const int owner = grid_.host_at(static_cast<int>(next_owner_++ % grid_.places()));
    routes.push_back({chunk.all().slice(part, count), kEveryHost, owner, kEveryHost});
  }
}

void Router::route_reducescatter(const Chunk& chunk, std::vector<Route>& routes) const {
  for_each_host(chunk, [&](int host, Range range) {
    routes.push_back({range, kEveryHost, grid_.proxy(host), host});
  });
}

bool Router::should_forward(const Broadcasts& broadcasts) const {
  std::vector<size_t> by_column(grid_.radix(0));
  size_t total = 0;
  for (const Broadcast& each : broadcasts) {
    by_column[grid_.digit(grid_.proxy(topology_.host_of[each.root]), 0)] += each.bytes;
    total += each.bytes;
  }
  // An owner's column sends its bytes along every row. With forwarding, a host sends about the
  // total.
  const size_t most = *std::max_element(by_column.begin(), by_column.end());
  return most * (grid_.radix(0) - 1) > total + kSpareBytes;
}

void Router::route_broadcast(const Chunk& chunk, size_t total_bytes, bool forwards,
                             std::vector<Route>& routes) {
  const int columns = grid_.radix(0), rows = grid_.places() / columns;
  for_each_host(chunk, [&](int source, Range range) {
    if (!forwards) return routes.push_back({range, source, grid_.proxy(source), kEveryHost});
    // The source's link is full with sending each byte once, so its column owns nothing.
    const int count = slice_count(range.size(), total_bytes, columns - 1);
    for (int part = 0; part < count; ++part, ++next_owner_) {
      const int column = (grid_.digit(source, 0) + 1 + next_owner_ % (columns - 1)) % columns;
      const int row = next_owner_ / (columns - 1) % rows;
      const int owner = grid_.host_at(row * columns + column);
      routes.push_back({range.slice(part, count), source, owner, kEveryHost});
    }
  });
}

}  // namespace hvdtf
