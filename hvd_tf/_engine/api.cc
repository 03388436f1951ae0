// The C interface, and the state that a process has only one of.

#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "carrier/mpi.h"
#include "carrier/ucx.h"
#include "collectives/share_memory.h"
#include "collectives/shares.h"
#include "handle.h"
#include "hvdtf.h"
#include "job.h"
#include "kernels/cpu.h"
#include "util/buffer_pool.h"

namespace hvdtf {
namespace {

// Never destroyed, since frameworks' threads outlive static objects.
struct Process {
  std::optional<Mpi> mpi;
  std::optional<Ucx> ucx;    // in an elastic job
  std::shared_ptr<Job> job;  // read and replaced with atomic_load and atomic_store
  bool is_forked_child = false;
  // Tells a delayed announcement that it is out of date. It orders nothing.
  std::atomic<uint64_t> announcements{0};
  FutexEvent announcement_replaced{};
}& process = *new Process;

std::shared_ptr<Job> current_job() {
  return process.is_forked_child ? nullptr : std::atomic_load(&process.job);
}

void watch_for_forks() {
  static std::once_flag once;
  std::call_once(once, pthread_atfork, nullptr, nullptr, +[] { process.is_forked_child = true; });
}

// Turns an exception into a text that lasts until this thread's next failure.
template <class Body>
const char* guarded(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

template <class Action>
void run_detached(Action action) {
  guarded([&] { std::thread(action).detach(); });
}

Duration from_seconds(double seconds) {
  return std::chrono::duration_cast<Duration>(std::min(seconds, 1e9) * 1s);
}

void submit(const hvdtf_request& request, Caller caller) {
  std::shared_ptr<Job> job = current_job();
  if (!job || !job->running) {
    return request.done(request.context, HVDTF_NOT_RUNNING,
                        process.is_forked_child
                            ? "A forked child cannot run collectives; only the rank itself can."
                            : "Horovod has not been initialized; use hvd.init().");
  }
  try {
    job->submit(request, caller);
  } catch (const std::bad_alloc&) {
    request.done(request.context, HVDTF_EXHAUSTED, "out of memory while starting a collective");
  }
}

void close_job(bool exiting) {
  std::shared_ptr<Job> job = current_job();
  if (!job) return;
  job->stop();
  std::string exiter = job->watchdog.close(exiting);
  // Every rank of an elastic job has stopped or died by now, so nothing is left to wait for.
  if (process.ucx) job->fail("the job's membership has changed.");
  job->messenger.close();
  process.ucx.reset();
  std::atomic_store(&process.job, {});
  if (!exiting && !exiter.empty()) {
    throw Error(HVDTF_ENDED, "cannot start again, because ", exiter, " has exited");
  }
}

// An on_exit handler, which unlike Python's exit handlers gets the exit status.
void finalize_at_exit(int status, void*) {
  if (process.is_forked_child || process.mpi->finalized()) return;
  std::shared_ptr<Job> job = current_job();
  if (status != 0 && job && job->topology.size > 1) {
    announce(text("ending the job: ", job->topology.describe(job->topology.rank),
                  " exited with status ", status, "."));
    process.mpi->abort(status);
  }
  job.reset();
  guarded([] { close_job(true); });
  process.mpi->finalize();
}

}  // namespace
}  // namespace hvdtf

using namespace hvdtf;

const char* hvdtf_adopt_mpi(const hvdtf_mpi* mpi) {
  return guarded([&] {
    process.mpi.emplace(*mpi).before_finalize([] { guarded([] { close_job(true); }); });
    watch_for_forks();
    if (mpi->finalize_at_exit) on_exit(finalize_at_exit, nullptr);
  });
}

const char* hvdtf_open_ucx(const char* library, int membership, const void** address,
                           size_t* bytes) {
  return guarded([&] {
    watch_for_forks();
    const std::string& own = process.ucx.emplace(library, membership).address();
    *address = own.data();
    *bytes = own.size();
  });
}

void hvdtf_send_heartbeats(int descriptor, double seconds) {
  run_detached([=] {
    pthread_setname_np(pthread_self(), "hvd_tf heartbeat");
    while (write(descriptor, "", 1) == 1 || errno == EINTR)
      std::this_thread::sleep_for(from_seconds(seconds));
  });
}

size_t hvdtf_segment_bytes(int ranks_here, int largest_host, int hosts) {
  return Messenger::inboxes_offset(ranks_here, largest_host, hosts) + ShmLink::bytes(ranks_here);
}

const char* hvdtf_start(const hvdtf_config* config) {
  return guarded([&] {
    if (!config->ucx_addresses) {
      auto abort = [] { process.mpi->abort(1); };
      return std::atomic_store(&process.job, std::make_shared<Job>(*process.mpi, *config, abort));
    }
    std::vector<std::string> peers;
    for (int rank = 0; rank < config->everyone.size; ++rank)
      peers.emplace_back(config->ucx_addresses[rank], config->ucx_address_bytes[rank]);
    process.ucx->set_peers(std::move(peers));
    std::atomic_store(&process.job, std::make_shared<Job>(*process.ucx, *config, nullptr));
  });
}

const char* hvdtf_add_set(const hvdtf_set* set) {
  return guarded([&] { current_job()->add_set(*set); });
}

const char* hvdtf_remove_set(int id) {
  return guarded([&] { current_job()->remove_set(id); });
}

const char* hvdtf_set_timeline(const hvdtf_timeline* timeline) {
  return guarded([&] {
    if (auto job = current_job()) job->watchdog.timeline().set(*timeline);
  });
}

long hvdtf_take_records(const hvdtf_record** records) {
  long count = -1;
  guarded([&] {
    if (auto job = current_job()) count = job->watchdog.timeline().take_records(records);
  });
  return count;
}

void hvdtf_write_events(const char* events) {
  if (auto job = current_job()) guarded([&] { job->watchdog.timeline().write_events(events); });
}

void hvdtf_submit(const hvdtf_request* request) { submit(*request, Caller::kNative); }

hvdtf_handle* hvdtf_begin(const hvdtf_request* request, hvdtf_allocator allocator) {
  hvdtf_handle* handle = new (std::nothrow) hvdtf_handle(*request, allocator);
  if (handle) submit(handle->request, Caller::kPython);
  return handle;
}

void hvdtf_cancel(hvdtf_handle* handle) {
  handle->is_cancelled = true;
  hvdtf_notice_cancellation();
}

int hvdtf_wait(hvdtf_handle* handle, double seconds) {
  auto is_done = [&] { return handle->status >= 0; };
  if (is_done() || seconds == 0) return handle->status;
  std::shared_ptr<Job> job = current_job();
  // Only at first: Python waits in slices, and a long wait must not spin in each.
  if (!handle->has_waited.exchange(true) && job && !handle->request.on_gpu) {
    job->progress_inline(handle->request, is_done);
  }
  handle->event.wait(is_done, 0us, from_seconds(seconds));
  return handle->status;
}

const char* hvdtf_message(const hvdtf_handle* handle) { return handle->message.c_str(); }

void hvdtf_release(hvdtf_handle* handle) { handle->release(); }

void hvdtf_notice_cancellation(void) {
  if (auto job = current_job()) job->notice_cancellation();
}

void hvdtf_stop(void) {
  if (auto job = current_job())
    guarded([&] {
      job->stop();
      job->watchdog.timeline().finish();
    });
}

void hvdtf_fail(const char* reason) {
  if (auto job = current_job()) job->fail(reason);
}

const char* hvdtf_close(void) {
  return guarded([] { close_job(false); });
}

void hvdtf_abort_after(double seconds, int status) {
  run_detached([=] {
    std::this_thread::sleep_for(from_seconds(seconds));
    process.mpi ? process.mpi->abort(status) : _exit(status);
  });
}

void hvdtf_announce_after(double seconds, const char* message) {
  const uint64_t mine = ++process.announcements;
  process.announcement_replaced.notify();
  if (!message) return;
  run_detached([=, copy = std::string(message)] {
    auto is_replaced = [&] { return process.announcements != mine; };
    for (auto due = Clock::now() + from_seconds(seconds); Clock::now() < due;) {
      if (process.announcement_replaced.wait(is_replaced, 0us, due - Clock::now())) return;
    }
    announce(copy);
  });
}

int hvdtf_query(const char* what, int process_set) {
  std::shared_ptr<Job> job = current_job();
  if (!job || !job->running) return HVDTF_QUERY_NOT_RUNNING;
  if (std::strcmp(what, "rank") == 0) return job->topology.rank;
  if (std::strcmp(what, "has_failed") == 0) return job->has_failed();
  if (std::strcmp(what, "has_had_absences") == 0) return job->has_had_absences();
  if (std::strcmp(what, "local_rank") == 0) return job->machine_rank;
  if (std::strcmp(what, "local_size") == 0) return job->machine_size;
  int size = job->process_sets.size(process_set);
  if (size == 0) return HVDTF_QUERY_UNKNOWN_SET;
  if (std::strcmp(what, "size") == 0) return size;
  auto set = job->own_set(process_set);
  return set && std::strcmp(what, "serial") == 0 ? set->serial : set != nullptr;
}

void hvdtf_own_share(int process_set, int64_t count, int64_t range[2]) {
  Range share{0, static_cast<size_t>(count)};
  std::shared_ptr<Job> job = current_job();
  if (auto set = job ? job->own_set(process_set) : nullptr) {
    share = Shares(set->topology).of(set->topology.local_rank, count);
  }
  range[0] = share.begin;
  range[1] = share.end;
}

void hvdtf_release_shared(void* address) {
  if (!process.is_forked_child) share_memory::release(address);
}

void hvdtf_control_traffic(uint64_t counts[2]) {
  counts[0] = Leader::messages_sent;
  counts[1] = Leader::bytes_sent;
}

int hvdtf_dtype(const char* name) {
  for (int code = 0; code < kDtypeCount; ++code) {
    if (std::strcmp(kDtypes[code].name, name) == 0) return code;
  }
  return -1;
}

const char* hvdtf_check_reduction(int dtype, int reduction) {
  return guarded([&] { check_reduction(checked_dtype(dtype), reduction); });
}

int hvdtf_nccl_version(const char* library) {
  int version = 0;
  guarded([&] { version = nccl::Api(library).version; });
  return version;
}

const char* hvdtf_nccl_facts(const char* library, int rank, const char* hostname,
                             const char* bus_id) {
  thread_local std::string facts;
  guarded([&] { facts = NcclLibrary(library).facts(rank, hostname, bus_id); });
  return facts.c_str();
}

const char* hvdtf_nccl_obstacle(const char* const* facts, int ranks) {
  return guarded([&] {
    if (auto obstacle = NcclAvailability({facts, facts + ranks}).obstacle)
      throw Error(HVDTF_INVALID, *obstacle);
  });
}

const char* hvdtf_vector_instructions(void) { return vector_instructions(); }

void* hvdtf_pool_take(size_t bytes) {
  void* buffer = nullptr;
  guarded([&] { buffer = BufferPool::instance().take(bytes); });
  return buffer;
}

void hvdtf_pool_return(void* buffer) {
  guarded([&] { BufferPool::instance().give_back(buffer); });
}
