#include "transport/network/network_pipeline.h"

#include <utility>

namespace hvdtf {

NetworkPipeline::NetworkPipeline(const Channel& channel, const Grid& grid, size_t smallest_section,
                                 SharedSegment& segment, std::function<void()> on_drain)
    : topology_(channel.topology),
      smallest_section_(smallest_section),
      segment_(segment),
      on_drain_(std::move(on_drain)),
      in_hop_(2 * grid.levels()) {
  for (size_t index = 0; index < segment.buffers.result_count; ++index) {
    buffers_.push_back({index, segment.buffers.result(index), InterHostExchange(channel, grid)});
    free_.push_back(&buffers_.back());
  }
}

bool NetworkPipeline::has_room(size_t window_bytes) const {
  return !free_.empty() && in_flight_.size() * segment_.buffers.chunk_bytes <= window_bytes;
}

// A buffer that was collected in this step may still be read by a slower rank.
NetworkPipeline::Buffer* NetworkPipeline::take_buffer() {
  auto found = std::find_if(free_.rbegin(), free_.rend(), [&](const Buffer* buffer) {
    return buffer->usable_from <= segment_.barrier.step();
  });
  if (found == free_.rend()) return nullptr;
  Buffer* buffer = *found;
  free_.erase(std::next(found).base());
  return buffer;
}

bool NetworkPipeline::carries(const Buffer& buffer) const {
  return buffer.lane % topology_.local_size == static_cast<size_t>(topology_.local_rank);
}

bool NetworkPipeline::has_returned(const Buffer& buffer, uint64_t by_step) const {
  const uint64_t mark = segment_.returned_in(buffer.index);
  return mark > buffer.entered_in && mark <= by_step + 1;
}

void NetworkPipeline::start(Buffer& buffer, const Stages& stages) {
  routes_.clear();
  stages.route(buffer.chunk, routes_);
  if (!carries(buffer)) return;
  buffer.exchange.start(buffer.data, buffer.lane, routes_);
  in_hop_[0].push_back(&buffer);
  ++carried_;
}

void NetworkPipeline::make_progress(const Stages& stages) {
  for (size_t hop = 0; hop < in_hop_.size(); ++hop) {
    std::deque<Buffer*>& queue = in_hop_[hop];
    for (; !queue.empty() && queue.front()->exchange.is_hop_done(); queue.pop_front()) {
      Buffer& buffer = *queue.front();
      buffer.exchange.advance(
          [&](Range range, int level, const std::vector<const char*>& partials) {
            stages.reduce(buffer.chunk, range, level, partials, buffer.data);
          });
      if (hop + 1 < in_hop_.size()) {
        in_hop_[hop + 1].push_back(&buffer);
      } else {
        segment_.returned_in(buffer.index) = segment_.barrier.step() + 1;
        --carried_;
      }
    }
  }
  if (is_draining_) on_drain_();
}

void NetworkPipeline::run(const std::vector<Chunker::Span>& spans, const Stages& stages,
                          Window& window) {
  // A whole number of messages, where a chunk holds several.
  size_t chunk_bytes = segment_.buffers.chunk_bytes;
  if (chunk_bytes > Transfers::kMessageBytes) chunk_bytes -= chunk_bytes % Transfers::kMessageBytes;
  Chunker chunker(topology_, chunk_bytes, spans, smallest_section_);
  Buffer *published = nullptr, *filled = nullptr;  // in the step before

  window.restart();
  for (size_t lane = 0;;) {
    const uint64_t step = segment_.barrier.step();
    if (filled) start(*filled, stages);

    const size_t window_bytes = segment_.window(step - 1);
    auto may_enter = [&] { return !chunker.is_exhausted() && has_room(window_bytes); };
    Buffer* entering = may_enter() ? take_buffer() : nullptr;
    if (entering) {
      chunker.cut(entering->chunk);
      entering->lane = lane++;
      entering->entered_in = step;
      in_flight_.push_back(entering);
      if (stages.publish) stages.publish(entering->chunk);
    }
    filled = stages.publish ? std::exchange(published, entering) : entering;
    if (filled) stages.fill(filled->chunk, filled->data);

    // Only what returned before the last barrier counts, so that all local ranks collect alike.
    while (!in_flight_.empty() && step > 0 && has_returned(*in_flight_.front(), step - 1)) {
      Buffer* buffer = in_flight_.front();
      stages.collect(buffer->chunk, buffer->data);
      window.note_arrival(buffer->chunk.bytes);
      buffer->usable_from = step + 1;
      free_.push_back(buffer);
      in_flight_.pop_front();
    }
    if (in_flight_.empty() && chunker.is_exhausted()) return;

    is_draining_ = chunker.is_exhausted() && !published && !filled;
    if (topology_.is_leader()) segment_.window(step) = window.bytes();
    make_progress(stages);
    const bool has_local_work = published || filled || may_enter();
    if (!has_local_work && carries(*in_flight_.front())) {
      chunk_poll_.until([&] {
        segment_.fault().check();
        make_progress(stages);
        return has_returned(*in_flight_.front(), step);
      });
    }
    if (carried_ == 0) {
      segment_.barrier.wait();
    } else {
      segment_.barrier.wait([&] { make_progress(stages); });
    }
  }
}

void NetworkPipeline::cancel() {
  for (Buffer& buffer : buffers_) buffer.exchange.cancel();
}

}  // namespace hvdtf
