#include "order/signature.h"

#include <algorithm>
#include <iomanip>
#include <iterator>

#include "base/error.h"

namespace hvdtf {
namespace {

std::string shape_text(const Request& request, const Tensor& tensor) {
  std::string result;
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    if (i > 0) result += ", ";
    result += i == 0 && request.kind == HVDTF_ALLGATHER ? "*" : text(tensor.shape[i]);
  }
  return "[" + result + "]";
}

// Calls visit(value, words) for each field, where words() is the same value for a reader.
template <class Visit>
void visit_fields(const Request& r, Visit visit) {
  auto exactly = std::setprecision(9);
  visit(r.kind, [&] { return text("collective ", kind_name(r.kind)); });
  visit(r.on_gpu, [&] { return text("it on the ", r.on_gpu ? "GPU" : "CPU"); });
  if (r.kind == HVDTF_BROADCAST) visit(r.root, [&] { return text("root_rank ", r.root); });
  if (r.kind == HVDTF_ALLREDUCE) {
    visit(r.reduction, [&] { return text("op ", reduction_info(r.reduction).name); });
    visit(r.prescale, [&] { return text("prescale_factor ", exactly, r.prescale); });
    visit(r.postscale, [&] { return text("postscale_factor ", exactly, r.postscale); });
    visit(r.wire, [&] { return text("compression ", r.wire < 0 ? "none" : kDtypes[r.wire].name); });
  }
  visit(r.tensors.size(), [&] { return text("a group of ", r.tensors.size()); });
  for (const Tensor& tensor : r.tensors) {
    auto where = [&] {
      return r.tensors.size() == 1 ? "" : text(" at position ", &tensor - r.tensors.data());
    };
    uint64_t shape = tensor.shape.size();
    for (size_t i = r.kind == HVDTF_ALLGATHER; i < tensor.shape.size(); ++i) {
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

std::string contrast(const std::string& first, size_t rank, const std::string& second) {
  return text("rank 0 has ", first, " but rank ", rank, " has ", second, ".");
}

std::string contrast_labels(const Texts& first, size_t rank, const Texts& second) {
  std::string only_first = surplus(first, second), only_second = surplus(second, first);
  if (only_first.empty() && only_second.empty()) {
    auto [a, b] = std::mismatch(first.begin(), first.end(), second.begin());
    return contrast(text(quote(*a), " at position ", a - first.begin()), rank, quote(*b));
  }
  if (only_first.empty()) return text("rank ", rank, " has ", only_second, " but rank 0 does not.");
  if (only_second.empty()) return text("rank 0 has ", only_first, " but rank ", rank, " does not.");
  return contrast(only_first, rank, only_second);
}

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
  return std::max(state[0], Match::kDisagreed + 1);
}

std::string describe(const Request& request) {
  Texts fields;
  visit_fields(request, [&](auto, auto words) { fields.push_back(words()); });
  return pack({pack(request.labels), pack(fields)});
}

std::string explain_mismatch(const Texts& descriptions) {
  const std::string advice = " Every rank must build the same model and pass the same arguments.";
  Texts first = unpack(descriptions[0]);
  for (size_t rank = 1; rank < descriptions.size(); ++rank) {
    Texts second = unpack(descriptions[rank]);
    Texts ours = unpack(first[1]), theirs = unpack(second[1]);
    // Labels say more than any field, except the first: the kind of collective.
    if (ours[0] == theirs[0] && first[0] != second[0]) {
      return contrast_labels(unpack(first[0]), rank, unpack(second[0])) + advice;
    }
    auto [a, b] = std::mismatch(ours.begin(), ours.end(), theirs.begin(), theirs.end());
    if (a != ours.end()) return contrast(*a, rank, *b) + advice;
  }
  return "the ranks disagree." + advice;
}

}  // namespace hvdtf
