// What a stage's custom call is told about its work. Saved models hold this format: numbers, texts
// and lists, separated by spaces, where a text or a list starts with its length.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "hvdtf.h"

namespace hvdtf_xla {

// An answer of hvdtf_query that was compiled into the function.
struct Assumption {
  std::string what;
  int process_set;
  int value;
};

struct Tensor {
  int32_t dtype;
  std::vector<int64_t> shape;
  size_t bytes;
  int64_t result_rows;  // -1 if the result has the tensor's shape
  int64_t first_row;    // where this rank's rows start in the result, or -1 if nothing reads that
};

struct Collective {
  hvdtf_request request{};  // only the options
  std::string key;
  std::string origin;
  std::vector<std::string> labels;
  std::vector<Tensor> tensors;
  std::vector<size_t> counter_bytes;  // for each enclosing loop
};

class Configuration {
 public:
  explicit Configuration(const std::string& text) : stream_(text) {
    stream_.imbue(std::locale::classic());
    read_all(assumptions, collectives);
  }

  // The length of one list, summed over the collectives.
  template <class List>
  size_t count(List Collective::* list) const {
    size_t total = 0;
    for (const Collective& collective : collectives) total += (collective.*list).size();
    return total;
  }

  std::vector<Assumption> assumptions;
  std::vector<Collective> collectives;

 private:
  template <class... Values>
  void read_all(Values&... values) {
    (read(values), ...);
  }

  template <class Number>
  void read(Number& number) {
    if (!(stream_ >> number)) throw std::runtime_error("hvd_tf: a compiled collective is damaged");
  }

  void read(std::string& text) {
    size_t bytes;
    read(bytes);
    text.resize(bytes);
    stream_.ignore().read(text.data(), bytes);
  }

  template <class Item>
  void read(std::vector<Item>& list) {
    size_t length;
    read(length);
    while (length-- > 0) read(list.emplace_back());
  }

  void read(Assumption& assumption) {
    read_all(assumption.what, assumption.process_set, assumption.value);
  }

  void read(Tensor& tensor) {
    std::string dtype;
    read_all(dtype, tensor.shape, tensor.bytes, tensor.result_rows, tensor.first_row);
    tensor.dtype = hvdtf_dtype(dtype.c_str());
  }

  void read(Collective& collective) {
    hvdtf_request& request = collective.request;
    std::string wire;
    read_all(request.kind, request.process_set, request.reduction, request.root, wire,
             request.prescale, request.postscale, collective.key, collective.origin,
             collective.labels, collective.tensors, collective.counter_bytes);
    request.wire = hvdtf_dtype(wire.c_str());
  }

  std::istringstream stream_;
};

}  // namespace hvdtf_xla
