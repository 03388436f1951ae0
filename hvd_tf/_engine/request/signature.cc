#include "request/signature.h"

#include <algorithm>
#include <iomanip>
#include <iterator>

#include "util/error.h"
#include "util/limits.h"

namespace hvdtf {
namespace {

std::string shape_text(const Request& request, const Tensor& tensor) {
  std::string result;
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    if (i > 0) result += ", ";
    result += i == 0 && request.has(kRowsMayDiffer) ? "*" : text(tensor.shape[i]);
  }
  return "[" + result + "]";
}

// Calls visit(value, words) for each field, where words() is the same value for a reader.
template <class Visit>
void visit_fields(const Request& r, Visit visit) {
  auto exactly = std::setprecision(9);
  visit(r.kind, [&] { return text("collective ", kind_name(r.kind)); });
  visit(r.on_gpu, [&] { return text("it on the ", r.on_gpu ? "GPU" : "CPU"); });
  if (r.has(kHasRoot)) visit(r.root, [&] { return text("root_rank ", r.root); });
  if (r.has(kReduces)) {
    visit(r.reduction, [&] { return text("op ", reduction_info(r.reduction).name); });
    visit(r.prescale, [&] { return text("prescale_factor ", exactly, r.prescale); });
    visit(r.postscale, [&] { return text("postscale_factor ", exactly, r.postscale); });
    visit(r.wire, [&] { return text("compression ", r.wire < 0 ? "none" : kDtypes[r.wire].name); });
  }
  visit(r.needs_everyone,
        [&] { return text(r.needs_everyone ? "a dense" : "a sparse", " tensor"); });
  visit(r.tensors.size(), [&] { return text("a group of ", r.tensors.size()); });
  for (const Tensor& tensor : r.tensors) {
    auto where = [&] {
      return r.tensors.size() == 1 ? "" : text(" at position ", &tensor - r.tensors.data());
    };
    uint64_t shape = tensor.shape.size();
    for (size_t i = r.has(kRowsMayDiffer); i < tensor.shape.size(); ++i) {
      shape = shape * 0x9e3779b97f4a7c15 + tensor.shape[i];
    }
    visit(tensor.dtype, [&] { return text("dtype ", kDtypes[tensor.dtype].name, where()); });
    visit(shape, [&] { return text("shape ", shape_text(r, tensor), where()); });
  }
}

// The labels of `have` that `lack` lacks, as a short list.
std::string surplus(Texts have, Texts lack) {
  constexpr size_t kShown = 5;
  std::sort(have.begin(), have.end());
  std::sort(lack.begin(), lack.end());
  Texts extra;
  std::set_difference(have.begin(), have.end(), lack.begin(), lack.end(),
                      std::back_inserter(extra));
  std::string list;
  for (size_t i = 0; i < std::min(extra.size(), kShown); ++i) {
    list += (i ? ", " : "") + quote(extra[i]);
  }
  return extra.size() > kShown ? text(list, " and ", extra.size() - kShown, " more") : list;
}

// Two ranks that disagree.
struct Pair {
  std::string contrast(const std::string& first, const std::string& second) const {
    return text("rank ", one, " has ", first, " but rank ", other, " has ", second, ".");
  }

  std::string contrast(const Texts& first, const Texts& second) const {
    std::string only_first = surplus(first, second), only_second = surplus(second, first);
    if (only_first.empty() && only_second.empty()) {
      auto [a, b] = std::mismatch(first.begin(), first.end(), second.begin());
      return contrast(text(quote(*a), " at position ", a - first.begin()), quote(*b));
    }
    if (only_first.empty()) return Pair{other, one}.contrast(second, first);
    if (!only_second.empty()) return contrast(only_first, only_second);
    return text("rank ", one, " has ", only_first, " but rank ", other, " does not.");
  }

  int one;
  int other;
};

}  // namespace

uint64_t signature(const Request& request) {
  uint64_t state[2] = {0, 0};
  auto add = [&](auto value) {
    state[1] = 0;
    std::memcpy(&state[1], &value, sizeof value);
    state[0] = std::hash<std::string_view>()({reinterpret_cast<char*>(state), sizeof state});
  };
  for (const std::string& label : request.labels) add(std::hash<std::string>()(label));
  visit_fields(request, [&](auto value, auto) { add(value); });
  // Small enough that the negotiation table can add up the signatures of a host's ranks.
  return std::max<uint64_t>(state[0] / kMaxRanksPerHost, Match::kFlags + 1) & ~Match::kFlags;
}

std::string describe(const Request& request) {
  Texts fields;
  visit_fields(request, [&](auto, auto words) { fields.push_back(words()); });
  return pack({pack(request.labels), pack(fields)});
}

std::string explain_mismatch(const Texts& descriptions, const std::vector<int>& job_ranks) {
  const std::string advice = " Every rank must build the same model and pass the same arguments.";
  size_t lowest = 0;
  while (descriptions[lowest].empty()) ++lowest;
  Texts first = unpack(descriptions[lowest]);
  for (size_t rank = lowest + 1; rank < descriptions.size(); ++rank) {
    if (descriptions[rank].empty()) continue;
    const Pair pair{job_ranks[lowest], job_ranks[rank]};
    Texts second = unpack(descriptions[rank]);
    Texts ours = unpack(first[1]), theirs = unpack(second[1]);
    // Labels say more than any field, except the first: the kind of collective.
    if (ours[0] == theirs[0] && first[0] != second[0]) {
      return pair.contrast(unpack(first[0]), unpack(second[0])) + advice;
    }
    auto [a, b] = std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end());
    if (a != ours.end()) return pair.contrast(*a, *b) + advice;
  }
  return "the ranks disagree." + advice;
}

}  // namespace hvdtf
