#pragma once

#include <list>
#include <map>

#include "point_to_point/envelope.h"

namespace hvdtf {

// A rank's receives that have no message yet, and the offers to it that have no receive yet.
// Whichever comes second takes the oldest that fits, which keeps each pair's messages in order.
class Matcher {
 public:
  struct Offer {
    int source;
    uint64_t number;
    Envelope envelope;
    std::string bytes = {};  // of a small message that had to wait
  };

  void add(Request& receive) { receives_[message_key(receive)].push_back(&receive); }
  void add(Offer offer) { offers_[offer.envelope.key].push_back(std::move(offer)); }

  std::optional<Offer> take_offer_for(const Request& receive) {
    return take(offers_, message_key(receive),
                [&](const Offer& offer) { return accepts(receive, offer.source); });
  }
  Request* take_receive_for(const Offer& offer) {
    auto fits = [&](Request* receive) { return accepts(*receive, offer.source); };
    return take(receives_, offer.envelope.key, fits).value_or(nullptr);
  }

  // Returns whether the offer was still here.
  bool withdraw(const Offer& offer) {
    auto is_same = [&](const Offer& o) {
      return o.source == offer.source && o.number == offer.number;
    };
    return take(offers_, offer.envelope.key, is_same).has_value();
  }
  void drop_offers_from(int source) {
    take_all(offers_, [&](const Offer& offer) { return offer.source == source; });
  }
  template <class Condition>
  std::list<Request*> take_receives(Condition condition) {
    return take_all(receives_, [&](Request* receive) { return condition(*receive); });
  }

 private:
  template <class Item>
  using Queues = std::map<MessageKey, std::list<Item>>;  // oldest first; none is empty

  static bool accepts(const Request& receive, int source) {
    return receive.root == source || receive.root == HVDTF_ANY_SOURCE;
  }

  template <class Item, class Condition>
  static std::optional<Item> take(Queues<Item>& queues, const MessageKey& key,
                                  Condition condition) {
    auto queue = queues.find(key);
    if (queue == queues.end()) return std::nullopt;
    auto found = std::find_if(queue->second.begin(), queue->second.end(), condition);
    if (found == queue->second.end()) return std::nullopt;
    Item item = std::move(*found);
    queue->second.erase(found);
    if (queue->second.empty()) queues.erase(queue);
    return item;
  }

  template <class Item, class Condition>
  static std::list<Item> take_all(Queues<Item>& queues, Condition condition) {
    std::list<Item> taken;
    for (auto queue = queues.begin(); queue != queues.end();) {
      std::list<Item>& items = queue->second;
      for (auto next = items.begin(); next != items.end();) {
        if (auto item = next++; condition(*item)) taken.splice(taken.end(), items, item);
      }
      queue = items.empty() ? queues.erase(queue) : std::next(queue);
    }
    return taken;
  }

  Queues<Request*> receives_;
  Queues<Offer> offers_;
};

}  // namespace hvdtf
