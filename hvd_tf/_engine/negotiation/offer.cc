#include "negotiation/offer.h"

namespace hvdtf {

size_t Offer::assign(const NegotiationTable::Batch& batch) {
  leaving_rank_ = batch.leaving_rank.value_or(-1);
  accepts_any_ = batch.accepts_any;
  is_eager_ = !batch.inputs.empty();
  count_ = batch.matches.size();
  char* end =
      reinterpret_cast<char*>(std::copy(batch.matches.begin(), batch.matches.end(), matches_));
  for (const std::string& inputs : batch.inputs) {
    const uint64_t size = inputs.size();
    std::memcpy(end, &size, sizeof size);
    end = std::copy(inputs.begin(), inputs.end(), end + sizeof size);
  }
  return end - reinterpret_cast<char*>(this);
}

void Offer::intersect_into(NegotiationTable::Batch& batch) const {
  if (leaving_rank_ > batch.leaving_rank.value_or(-1)) batch.leaving_rank = leaving_rank_;
  const Match *theirs = matches_, *end = matches_ + count_;
  if (batch.accepts_any != accepts_any_) {
    if (batch.accepts_any) batch.matches.assign(theirs, end);
    batch.accepts_any = false;
    for (Match& match : batch.matches) match.signature |= Match::kAbsences;
    return;
  }
  size_t kept = 0;
  for (Match match : batch.matches) {
    while (theirs != end && theirs->key < match.key) ++theirs;
    if (theirs == end || !(theirs->key == match.key)) continue;
    match.merge(*theirs);
    batch.matches[kept++] = match;
  }
  batch.matches.resize(kept);
}

void Offer::copy_inputs(const std::vector<Match>& matches, std::string& inputs) const {
  inputs.clear();
  const char* at = reinterpret_cast<const char*>(matches_ + count_);
  for (size_t i = 0, found = 0; found < matches.size(); ++i) {
    uint64_t size;
    std::memcpy(&size, at, sizeof size);
    if (matches_[i].key == matches[found].key) inputs.append(at + sizeof size, size), ++found;
    at += sizeof size + size;
  }
}

}  // namespace hvdtf
