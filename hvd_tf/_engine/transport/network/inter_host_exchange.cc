#include "transport/network/inter_host_exchange.h"

#include <utility>

namespace hvdtf {

void InterHostExchange::start_first_hop(char* chunk, size_t lane,
                                        const std::vector<Route>& routes) {
  constexpr auto kTag = Transfers::kToOwner;
  const int here = topology_.host;
  chunk_ = chunk;
  lane_ = lane;
  routes_ = routes;
  for (const Route& route : routes) {
    char* place = chunk + route.range.begin;
    const size_t bytes = route.range.size();
    if (!owns(route) || route.source == here) continue;
    if (route.source != Route::kEveryHost) {
      transfers_.receive(place, bytes, carrier(route.source), kTag);
      continue;
    }
    received_.resize(std::max(received_.size(), bytes * (topology_.host_count() - 1)));
    partials_.assign(topology_.host_count(), place);
    char* next = received_.data();
    for_other_hosts([&](int host) {
      transfers_.receive(next, bytes, carrier(host), kTag);
      partials_[host] = std::exchange(next, next + bytes);
    });
  }
  for (const Route& route : routes) {
    if (route.source != here && route.source != Route::kEveryHost) continue;
    auto send = [&](int host) {
      transfers_.send(chunk + route.range.begin, route.range.size(), carrier(host), kTag);
    };
    if (route.owner == Route::kEveryHost) {
      for_other_hosts(send);
    } else if (route.owner != here) {
      send(route.owner);
    }
  }
}

void InterHostExchange::start_second_hop(const Reduce& reduce) {
  constexpr auto kTag = Transfers::kFromOwner;
  for (const Route& route : routes_) {
    if (!route.is_distributed || owns(route) || route.source == topology_.host) continue;
    transfers_.receive(chunk_ + route.range.begin, route.range.size(), carrier(route.owner), kTag);
  }
  for (const Route& route : routes_) {
    if (!owns(route)) continue;
    if (route.source == Route::kEveryHost) reduce(route.range, partials_);
    if (!route.is_distributed) continue;
    for_other_hosts([&](int host) {
      if (host == route.source) return;
      transfers_.send(chunk_ + route.range.begin, route.range.size(), carrier(host), kTag);
    });
  }
}

}  // namespace hvdtf
