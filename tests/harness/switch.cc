// A network switch whose ports have a rate and a delay, for kernels without netem.
// Usage: switch BITS_PER_SECOND ONE_WAY_SECONDS NAMESPACE...
//
// It gives each namespace a TAP device named eth0, prints a line, and runs until its input ends.
// A frame queues for its sender's port and then for its receiver's, and none is dropped. With TCP
// segmentation offload, frames are up to 64 KiB long, so one core carries several Gbit/s.

#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

namespace {

constexpr size_t kOffloadHeaderBytes = 10;  // virtio_net_hdr, which is not on the wire
constexpr size_t kAddressBytes = 6;

struct Port {
  int tap;
  double sends_until = 0;
  double receives_until = 0;
};

struct Frame {
  size_t port;  // the receiver's
  bool has_passed_receiver;
  std::string bytes;
};

int checked(int result, const char* what) {
  if (result < 0) std::perror(what), std::exit(1);
  return result;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int open_tap(const std::string& name_space) {
  checked(
      setns(checked(open(("/run/netns/" + name_space).c_str(), O_RDONLY), "open"), CLONE_NEWNET),
      "setns");
  const int tap = checked(open("/dev/net/tun", O_RDWR | O_NONBLOCK), "/dev/net/tun");
  ifreq request{};
  std::strcpy(request.ifr_name, "eth0");
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  checked(ioctl(tap, TUNSETIFF, &request), "TUNSETIFF");
  checked(ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4), "TUNSETOFFLOAD");
  return tap;
}

class Switch {
 public:
  Switch(double bits_per_second, double delay)
      : seconds_per_byte_(8 / bits_per_second), delay_(delay) {}

  void add_port(int tap) {
    ports_.push_back({tap});
    polled_.push_back({tap, POLLIN, 0});
  }

  void run() {
    while (!polled_[0].revents) {
      const double wait = due_.empty() ? 1 : std::clamp(due_.begin()->first - now(), 0., 1.);
      const timespec timeout{0, static_cast<long>(wait * 999'999'999)};
      ppoll(polled_.data(), polled_.size(), &timeout, nullptr);
      for (size_t port = 0; port < ports_.size(); ++port) {
        if (polled_[port + 1].revents) read_frames(port);
      }
      while (!due_.empty() && due_.begin()->first <= now()) advance_first();
    }
  }

 private:
  double duration(size_t bytes) const { return (bytes - kOffloadHeaderBytes) * seconds_per_byte_; }

  void read_frames(size_t from) {
    static char buffer[1 << 17];
    Port& sender = ports_[from];
    for (ssize_t size; (size = read(sender.tap, buffer, sizeof buffer)) > 0;) {
      const char* header = buffer + kOffloadHeaderBytes;
      port_of_[{header + kAddressBytes, kAddressBytes}] = from;
      const auto known = port_of_.find({header, kAddressBytes});
      sender.sends_until = std::max(sender.sends_until, now()) + duration(size);
      for (size_t to = 0; to < ports_.size(); ++to) {
        if (known == port_of_.end() ? to == from : to != known->second) continue;
        due_.emplace(sender.sends_until + delay_, Frame{to, false, std::string(buffer, size)});
      }
    }
  }

  // The switch cuts through, so a frame is late only if the receiver's port is still busy.
  void advance_first() {
    auto node = due_.extract(due_.begin());
    Frame& frame = node.mapped();
    Port& receiver = ports_[frame.port];
    if (frame.has_passed_receiver) {
      // A device that is still down refuses the frame, as a real one would.
      [[maybe_unused]] ssize_t written =
          write(receiver.tap, frame.bytes.data(), frame.bytes.size());
      return;
    }
    frame.has_passed_receiver = true;
    node.key() = receiver.receives_until =
        std::max(node.key(), receiver.receives_until + duration(frame.bytes.size()));
    due_.insert(std::move(node));
  }

  const double seconds_per_byte_;
  const double delay_;
  std::vector<Port> ports_;
  std::vector<pollfd> polled_{{STDIN_FILENO, POLLIN, 0}};
  std::map<std::string, size_t> port_of_;  // by Ethernet address
  std::multimap<double, Frame> due_;
};

}  // namespace

int main(int count, char** arguments) {
  Switch network(std::atof(arguments[1]), std::atof(arguments[2]));
  for (int i = 3; i < count; ++i) network.add_port(open_tap(arguments[i]));
  // The hosts share its cores, and their spinning must not delay frames.
  const sched_param priority{2};
  if (sched_setscheduler(0, SCHED_FIFO, &priority) < 0) setpriority(PRIO_PROCESS, 0, -20);
  prctl(PR_SET_TIMERSLACK, 1);
  std::puts("ready");
  std::fflush(stdout);
  network.run();
}
