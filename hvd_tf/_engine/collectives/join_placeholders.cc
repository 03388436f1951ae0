#include "collectives/join_placeholders.h"

#include "transport/metadata.h"

namespace hvdtf {
namespace {

template <class AnyRequest, class Visit>
void visit_form(AnyRequest& r, Visit visit) {
  visit(r.kind), visit(r.reduction), visit(r.wire), visit(r.prescale), visit(r.postscale);
  visit(r.on_gpu), visit(r.needs_everyone);
}

std::string encode(const Request& request) {
  std::string encoded;
  visit_form(request, [&](const auto& field) { append_bytes(encoded, field); });
  for (const Tensor& tensor : request.tensors) {
    append_bytes(encoded, tensor.dtype);
    append_bytes(encoded, tensor.bytes);
  }
  return encoded;
}

void decode(const std::string& encoded, Request& request) {
  size_t at = 0;
  auto read = [&](auto& field) {
    at += encoded.copy(reinterpret_cast<char*>(&field), sizeof field, at);
  };
  visit_form(request, read);
  while (at < encoded.size()) {
    Tensor& tensor = request.tensors.emplace_back();
    read(tensor.dtype);
    read(tensor.bytes);
  }
}

}  // namespace

std::deque<Request> make_join_placeholders(Transport& host, int ranks, Requests& requests,
                                           JoinedRanks& joined) {
  const bool has_joined = !requests[0];
  Texts forms;
  for (size_t i = 0; i < requests.size() && !has_joined; ++i) forms.push_back(encode(*requests[i]));
  std::string packed = pack(forms);

  const std::vector<uint64_t> sizes = gather_numbers(host, ranks, {packed.size()});
  int root = -1;
  for (int rank = 0; rank < ranks; ++rank) {
    if (sizes[rank] == 0) joined.ranks.push_back(rank);
    if (sizes[rank] > 0) root = rank;
  }
  if (has_joined) packed.resize(sizes[root]);
  host.broadcast({{root, packed.data(), has_joined ? packed.data() : nullptr, sizes[root]}});

  std::deque<Request> placeholders;
  if (!has_joined) return placeholders;
  forms = unpack(packed);
  for (size_t i = 0; i < requests.size(); ++i) {
    requests[i] = &placeholders.emplace_back();
    decode(forms[i], *requests[i]);
  }
  return placeholders;
}

}  // namespace hvdtf
