// An NCCL whose ranks trade files. Its work is deferred on the stream, and it enforces the rules
// of the version that DOUBLE_NCCL_VERSION names. A communicator fails from its collective or its
// group of transfers number DOUBLE_NCCL_FAIL_AT on. In group DOUBLE_NCCL_HANG_AT, where 0 is the
// set-up, it waits for a peer that never connects.

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "double.h"

using namespace fake;

namespace {

constexpr int kInvalidArgument = 4, kInvalidUsage = 5, kRemoteError = 6, kInProgress = 7;
constexpr int kBfloat16 = 9;
constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

// NCCL holds such a text. A test makes an older build by changing it in the library's file.
const volatile char kBuild[] = "NCCL version 2+cuda12.4";
bool has_cuda_11() { return kBuild[sizeof kBuild - 4] != '0'; }
int version() { return setting("DOUBLE_NCCL_VERSION", 22703); }

bool exists(const std::string& file) { return access(file.c_str(), F_OK) == 0; }

struct Id {
  char path[128];
};
struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};
enum Kind { kAllReduce, kBroadcast, kAllGather, kReduceScatter, kTransfer };
struct Call {
  Kind kind;
  const char* from;
  char* to;
  size_t count;
  int type, op, root;
  Stream* stream;
  int peer = -1;  // for a send, which has no `to`, or a receive
};

struct Brain {
  Brain(float value = 0) : bits(__builtin_bit_cast(unsigned, value) >> 16) {}
  operator float() const { return __builtin_bit_cast(float, unsigned{bits} << 16); }
  unsigned short bits;
};

template <class T>
void combine(char* total, const char* more, size_t count, int op) {
  for (size_t i = 0; i < count; ++i) {
    T &a = ((T*)total)[i], b = ((const T*)more)[i];
    a = op == 0 ? T(a + b) : op == 1 ? T(a * b) : op == 2 ? (a < b ? b : a) : (b < a ? b : a);
  }
}
constexpr decltype(&combine<float>) kCombine[] = {
    combine<int8_t>,   combine<uint8_t>,  combine<int32_t>, combine<uint32_t>, combine<int64_t>,
    combine<uint64_t>, combine<_Float16>, combine<float>,   combine<double>,   combine<Brain>};

// Two communicators' kernels may not fit on the GPU together, and then each can wait for the other.
struct Running {
  Running() { require(++count == 1, "two communicators run at once"); }
  ~Running() { --count; }
  static inline std::atomic<int> count{0};
};

struct Comm {
  std::string file(long number, int of_rank) const {
    return path + "-" + std::to_string(number) + "-" + std::to_string(of_rank);
  }

  void exchange(const Call& call, long number) {
    Running running;
    if (number >= setting("DOUBLE_NCCL_FAIL_AT", 1 << 30)) error = kRemoteError;
    const size_t bytes = call.count * kSizes[call.type];
    const long shape[] = {call.kind, long(call.count), call.type, call.op, call.root};
    const size_t parts = call.kind == kReduceScatter ? size : 1;
    double_counters.nccl_bytes += bytes;
    auto gives = [&](int someone) { return call.root < 0 || call.root == someone; };
    if (!error) {
      std::ofstream out(file(number, rank) + "~");
      out.write((const char*)shape, sizeof shape);
      if (gives(rank)) out.write(behind_device(call.from), bytes * parts);
      out.close();
      std::rename((file(number, rank) + "~").c_str(), file(number, rank).c_str());
    }
    std::vector<char> more(bytes);
    for (int peer = 0; peer < size; ++peer) {
      while (!exists(file(number, peer))) {
        if (aborted) return;
        nap();
      }
      std::ifstream in(file(number, peer));
      long theirs[5];
      in.read((char*)theirs, sizeof theirs);
      require(std::equal(shape, shape + 5, theirs), "the ranks make different NCCL calls");
      if (!gives(peer)) continue;
      if (call.kind == kAllGather) {
        in.read(behind_device(call.to) + peer * bytes, bytes);
        continue;
      }
      if (call.kind == kReduceScatter) in.seekg(rank * bytes, std::ios::cur);
      bool is_first = peer == std::max(call.root, 0);
      in.read(is_first ? behind_device(call.to) : more.data(), bytes);
      if (!is_first) kCombine[call.type](behind(call.to), more.data(), call.count, call.op);
    }
    unlink(file(number - 1, rank).c_str());  // everyone has moved on from that one
  }

  // The file of a transfer, or with the number -1, the mark that its connection is being made.
  std::string link_file(const Call& call, long number) const {
    auto [sender, receiver] = call.to ? std::pair(call.peer, rank) : std::pair(rank, call.peer);
    return file(number, sender) + "-to-" + std::to_string(receiver);
  }

  // The transfers of a group progress together. A send holds the GPU until it is received.
  void transfer(const std::vector<Call>& together) {
    Running running;
    if (transfer_groups++ >= setting("DOUBLE_NCCL_FAIL_AT", 1 << 30)) error = kRemoteError;
    while (error && !aborted) nap();
    std::vector<std::string> sent;
    for (const Call& call : together) {
      if (call.to || aborted) continue;
      const std::string& name = sent.emplace_back(link_file(call, sends[call.peer]++));
      std::ofstream(name + "~").write(behind_device(call.from), call.count);
      std::rename((name + "~").c_str(), name.c_str());
    }
    for (const Call& call : together) {
      if (!call.to) continue;
      const std::string name = link_file(call, receives[call.peer]++);
      while (!exists(name) && !aborted) nap();
      if (aborted) return;
      std::ifstream in(name);
      in.read(behind_device(call.to), call.count);
      require(in && in.peek() == EOF, "a send and its receive differ in size");
      unlink(name.c_str());
    }
    for (const std::string& name : sent) {
      while (exists(name) && !aborted) nap();
    }
  }

  // Whether it has to connect to a peer that will never answer.
  bool is_stuck() const { return groups == setting("DOUBLE_NCCL_HANG_AT", -1); }

  // The first transfer each way between two ranks connects them, which takes a call on both hosts.
  bool try_connect() const {
    bool is_connected = !is_stuck();
    for (const Call& call : group) {
      if (call.peer < 0) continue;
      const std::string mark = link_file(call, -1) + "-at-";
      std::ofstream{mark + std::to_string(rank)};
      is_connected &= exists(mark + std::to_string(call.peer));
    }
    return is_connected;
  }

  void launch() {
    std::vector<Call> transfers;
    for (const Call& call : std::exchange(group, {})) {
      if (call.peer >= 0) {
        transfers.push_back(call);
      } else {
        call.stream->defer([this, call, number = calls++] { exchange(call, number); });
      }
    }
    if (!transfers.empty()) transfers[0].stream->defer([this, transfers] { transfer(transfers); });
  }

  std::string end_mark(int of_rank) const { return file(0, of_rank) + "-ended"; }

  std::string path;
  int size, rank;
  bool is_blocking;
  int polls_needed;  // a non-blocking call takes effect only when it has been polled
  std::vector<Call> group{};
  long calls = 0, groups = 0, transfer_groups = 0;
  std::map<int, long> sends{}, receives{};  // by peer
  std::atomic<bool> is_in_group{false};
  std::atomic<int> error{0};
  std::atomic<bool> aborted{false};
};

thread_local Comm* grouping = nullptr;
thread_local int group_depth = 0;

thread_local bool was_non_blocking = false;

int end_group() {
  Comm* comm = std::exchange(grouping, nullptr);
  require(comm || !was_non_blocking || version() < 22300 || version() >= 22600,
          "an empty group follows a stale pointer");
  if (!comm) return 0;
  ++double_counters.nccl_groups;
  ++comm->groups;
  was_non_blocking = !comm->is_blocking;
  if (comm->is_blocking) {
    while (!comm->try_connect() && !comm->aborted) nap();
    if (comm->aborted) return kRemoteError;
    comm->launch();
  } else {
    double_counters.nccl_threads += version() >= 22300;
    comm->polls_needed = 3;
  }
  comm->is_in_group = false;
  return comm->is_blocking ? 0 : kInProgress;
}

int enqueue(Comm* comm, const Call& call) {
  require(!comm->aborted && comm->polls_needed == 0, "a call on a communicator that is not ready");
  if (call.type == kBfloat16 && (version() < 21000 || !has_cuda_11())) return kInvalidArgument;
  if (call.peer >= comm->size) return kInvalidArgument;
  require(grouping == comm || !comm->is_in_group.exchange(true), "two threads use a communicator");
  ++double_counters.nccl_calls;
  (grouping = comm)->group.push_back(call);
  return group_depth > 0 ? 0 : end_group();
}

// Buffers may overlap only where NCCL's documents call the operation in place.
void require_apart_or_in_place(const char* part, const char* whole, size_t bytes, Comm* comm) {
  require(part == whole + comm->rank * bytes || part + bytes <= whole ||
              part >= whole + comm->size * bytes,
          "the buffers overlap");
}

bool has_one_version(const Comm& comm) {
  const std::string own = comm.file(0, comm.rank) + "-version";
  require(symlink(std::to_string(version()).c_str(), own.c_str()) == 0, "an id was used twice");
  for (int peer = 0; peer < comm.size; ++peer) {
    char theirs[16] = "";
    while (readlink((comm.file(0, peer) + "-version").c_str(), theirs, 15) < 0) nap();
    if (std::atoi(theirs) != version()) return false;
  }
  return true;
}

int make(Comm** comm, int size, Id id, int rank, bool is_blocking) {
  int device;
  require(cuCtxGetDevice(&device) == 0, "NCCL needs a current context");
  is_blocking = setting("NCCL_COMM_BLOCKING", is_blocking);
  *comm = new Comm{id.path, size, rank, is_blocking, is_blocking ? 0 : 3};
  if (!has_one_version(**comm) && version() >= 22300) return kInvalidUsage;
  while (is_blocking && (*comm)->is_stuck()) nap();
  return is_blocking ? 0 : kInProgress;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* code) { return *code = version(), 0; }
const char* ncclGetErrorString(int) { return "remote process exited or there was a network error"; }
int ncclGetUniqueId(Id* id) {
  static std::atomic<int> made{0};
  std::snprintf(id->path, sizeof id->path, "%s/%d.%d", std::getenv("TMPDIR"), getpid(), made++);
  return 0;
}
int ncclCommInitRank(Comm** comm, int size, Id id, int rank) {
  return make(comm, size, id, rank, true);
}
int ncclCommInitRankConfig(Comm** comm, int size, Id id, int rank, Config* config) {
  require(version() >= 21400 && config->magic == 0xcafebeef, "no such config in this version");
  return make(comm, size, id, rank, config->blocking);
}
// Among the ranks of a host, this is a collective.
int ncclCommDestroy(Comm* comm) {
  require(!comm->aborted, "destroyed after abort");
  std::ofstream{comm->end_mark(comm->rank)};
  for (int peer = 0; peer < comm->size; ++peer) {
    while (!exists(comm->end_mark(peer))) nap();
  }
  return 0;
}
int ncclCommAbort(Comm* comm) {
  std::fputs("the communicator was aborted\n", stderr);
  std::ofstream{comm->end_mark(comm->rank)};
  return comm->aborted = true, 0;
}
int ncclCommGetAsyncError(Comm* comm, int* state) {
  require(!comm->aborted, "polled after abort");
  if (comm->polls_needed > 0 && comm->try_connect() && --comm->polls_needed == 0) comm->launch();
  return *state = comm->polls_needed ? kInProgress : comm->error.load(), 0;
}
int ncclGroupStart() { return ++group_depth, 0; }
int ncclGroupEnd() { return --group_depth > 0 ? 0 : end_group(); }
int ncclSend(const char* from, size_t count, int type, int peer, Comm* comm, Stream* stream) {
  require(version() >= 2700, "sending needs NCCL 2.7");
  return enqueue(comm, {kTransfer, from, nullptr, count * kSizes[type], type, 0, 0, stream, peer});
}
int ncclRecv(char* to, size_t count, int type, int peer, Comm* comm, Stream* stream) {
  return enqueue(comm, {kTransfer, nullptr, to, count * kSizes[type], type, 0, 0, stream, peer});
}
int ncclAllReduce(const char* from, char* to, size_t count, int type, int op, Comm* comm,
                  Stream* stream) {
  return enqueue(comm, {kAllReduce, from, to, count, type, op, -1, stream});
}
int ncclBroadcast(const char* from, char* to, size_t count, int type, int root, Comm* comm,
                  Stream* stream) {
  return enqueue(comm, {kBroadcast, from, to, count, type, 0, root, stream});
}

// PyTorch's own back end needs these four.
int ncclCommFinalize(Comm*) { return 0; }
int ncclCommCount(Comm* comm, int* size) { return *size = comm->size, 0; }
int ncclCommUserRank(Comm* comm, int* rank) { return *rank = comm->rank, 0; }
int ncclBcast(char* data, size_t count, int type, int root, Comm* comm, Stream* stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

int ncclAllGather(const char* from, char* to, size_t count, int type, Comm* comm, Stream* stream) {
  require_apart_or_in_place(from, to, count * kSizes[type], comm);
  return enqueue(comm, {kAllGather, from, to, count, type, 0, -1, stream});
}
int ncclReduceScatter(const char* from, char* to, size_t count, int type, int op, Comm* comm,
                      Stream* stream) {
  require_apart_or_in_place(to, from, count * kSizes[type], comm);
  return enqueue(comm, {kReduceScatter, from, to, count, type, op, -1, stream});
}
}
