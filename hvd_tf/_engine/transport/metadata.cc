#include "transport/metadata.h"

namespace hvdtf {

std::vector<uint64_t> gather_numbers(Transport& host, int ranks,
                                     const std::vector<uint64_t>& mine) {
  std::vector<uint64_t> all(mine.size() * ranks);
  Broadcasts broadcasts;
  for (int rank = 0; rank < ranks; ++rank) {
    broadcasts.push_back({rank, reinterpret_cast<const char*>(mine.data()),
                          reinterpret_cast<char*>(all.data() + rank * mine.size()),
                          mine.size() * sizeof(uint64_t)});
  }
  host.broadcast(broadcasts);
  return all;
}

Texts gather_texts(Transport& host, int ranks, const std::string& mine) {
  const std::vector<uint64_t> sizes = gather_numbers(host, ranks, {mine.size()});
  Texts all(ranks);
  Broadcasts broadcasts;
  for (int rank = 0; rank < ranks; ++rank) {
    all[rank].resize(sizes[rank]);
    broadcasts.push_back({rank, mine.data(), all[rank].data(), sizes[rank]});
  }
  host.broadcast(broadcasts);
  return all;
}

}  // namespace hvdtf
