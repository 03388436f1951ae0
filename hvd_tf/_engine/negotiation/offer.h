#pragma once

#include "carrier/pages.h"
#include "negotiation/table.h"

namespace hvdtf {

// The message of a round: the keys that some hosts have all got ready. Only its used part travels.
class Offer : public OnOwnPages {
 public:
  // Returns the bytes to send.
  size_t assign(const NegotiationTable::Batch& batch);
  // Keeps in `batch` what this offer has too. Intersecting with one offer twice does no harm.
  void intersect_into(NegotiationTable::Batch& batch) const;
  bool is_eager() const { return is_eager_; }
  // The eager inputs of the given matches, all of which this offer has, end to end.
  void copy_inputs(const std::vector<Match>& matches, std::string& inputs) const;

 private:
  int32_t leaving_rank_;  // -1 for none
  bool accepts_any_;
  bool is_eager_;
  uint64_t count_;
  // In an eager offer, which has few, the size and the bytes of each one's inputs follow them.
  Match matches_[kMaxPending];
};

}  // namespace hvdtf
