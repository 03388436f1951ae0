#pragma once

#include "order/request.h"

namespace hvdtf {

// Requests that run together, sorted by how their bytes move.
struct Batch {
  void add(Request* request) {
    all.push_back(request);
    Requests* by_kind[] = {&allreduces, &copies, &copies, &swaps, &scatters, &signals, &signals};
    bool is_adasum = request->reduces() && request->reduction == HVDTF_ADASUM;
    (is_adasum ? adasums : *by_kind[request->kind]).push_back(request);
  }

  Requests all, allreduces, adasums, scatters, copies, swaps, signals;
};

}  // namespace hvdtf
