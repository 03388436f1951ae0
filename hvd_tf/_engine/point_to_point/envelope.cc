#include "point_to_point/envelope.h"

#include "util/error.h"
#include "util/serialization.h"

namespace hvdtf {
namespace {

// The shape, the name and the GPU's facts follow.
struct Fields {
  int32_t set;
  int32_t dtype;
  uint32_t ndim;
  uint32_t name_bytes;
  int64_t reply_to;
  uint64_t bytes;
  uint64_t facts_bytes;
};

std::string take_text(std::string_view& encoded, size_t bytes) {
  std::string taken(encoded.substr(0, bytes));
  encoded.remove_prefix(bytes);
  return taken;
}

std::string describe(Dtype dtype, const std::vector<int64_t>& shape) {
  std::string sizes;
  for (int64_t size : shape) {
    sizes += (sizes.empty() ? "" : ", ") + (size == HVDTF_ANY_ROWS ? "*" : text(size));
  }
  return text(kDtypes[dtype].name, " of shape [", sizes, "]");
}

}  // namespace

std::string Envelope::encode(const Request& send, const std::string& gpu_facts) {
  const Tensor& tensor = send.tensors[0];
  std::string encoded;
  append_bytes(encoded, Fields{send.set, tensor.dtype, static_cast<uint32_t>(tensor.shape.size()),
                               static_cast<uint32_t>(send.name.size()), send.reply_to, tensor.bytes,
                               gpu_facts.size()});
  for (int64_t size : tensor.shape) append_bytes(encoded, size);
  return encoded + send.name + gpu_facts;
}

Envelope Envelope::decode(std::string_view& encoded) {
  const auto fields = take<Fields>(encoded);
  std::vector<int64_t> shape(fields.ndim);
  for (int64_t& size : shape) size = take<int64_t>(encoded);
  std::string name = take_text(encoded, fields.name_bytes);
  return {{fields.set, std::move(name), fields.reply_to},
          static_cast<Dtype>(fields.dtype),
          std::move(shape),
          fields.bytes,
          take_text(encoded, fields.facts_bytes)};
}

std::optional<std::string> Envelope::disagreement(const Request& receive, int sender,
                                                  int receiver) const {
  const Tensor& wanted = receive.tensors[0];
  auto fits = [](int64_t sent, int64_t size) { return size == sent || size == HVDTF_ANY_ROWS; };
  if (wanted.dtype == dtype && (!wanted.output || wanted.bytes == bytes) &&
      std::equal(shape.begin(), shape.end(), wanted.shape.begin(), wanted.shape.end(), fits)) {
    return std::nullopt;
  }
  return text("rank ", sender, " sends ", describe(dtype, shape), " but rank ", receiver,
              " expects ", describe(wanted.dtype, wanted.shape), ".");
}

}  // namespace hvdtf
