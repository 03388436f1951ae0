// Feeds a Window arrivals on a made-up clock, and prints its size after each line of the input.
// A line is: whether it starts an operation, how many chunks arrive, and the ms before each.

#include "transport/network/window.h"

#include <cstdio>

int main() {
  using namespace hvdtf;
  Window window(1 << 20, 10ms);
  Clock::time_point now(1h);
  for (int starts, chunks, ms; std::scanf("%d %d %d", &starts, &chunks, &ms) == 3;) {
    if (starts) window.restart(now);
    while (chunks-- > 0) window.note_arrival(256 << 10, now += ms * 1ms);
    std::printf("%zu\n", window.bytes());
  }
}
