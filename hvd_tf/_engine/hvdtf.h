/* The whole engine, as seen by Python and by the framework shims. It is private to hvd_tf:
 * hvd_tf/_core/binding/library.py mirrors these declarations. */
#ifndef HVDTF_H_
#define HVDTF_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Only HVDTF_ENDED is fatal. After any other status the job stays usable. */
enum hvdtf_status {
  HVDTF_OK,
  HVDTF_INVALID,     /* this rank's request makes no sense */
  HVDTF_MISMATCH,    /* the ranks disagree; all of them are told */
  HVDTF_NOT_RUNNING, /* before init, after shutdown, or in a forked child */
  HVDTF_ENDED,       /* a peer has left or a transport has failed */
  HVDTF_CANCELLED,
  HVDTF_EXHAUSTED /* out of memory, or past a limit */
};

enum hvdtf_kind {
  HVDTF_ALLREDUCE,
  HVDTF_BROADCAST,
  HVDTF_ALLGATHER,
  HVDTF_ALLTOALL,
  HVDTF_REDUCESCATTER,
  HVDTF_BARRIER,
  HVDTF_JOIN,
  /* For the sharded optimizer. Tensors count as flat, and a share is from hvdtf_own_share.
   * An allreduce whose output is only this rank's share. It may be that part of the input. */
  HVDTF_REDUCE_SHARES,
  /* Fills in the other ranks' shares of a tensor, which is both the input and the output. */
  HVDTF_GATHER_SHARES,
  /* Sets `receipt[i]` to zeroed memory of tensor i's size that all ranks of the host map. It is
   * host memory, and lasts until hvdtf_release_shared. */
  HVDTF_SHARE_MEMORY,
  /* Not collectives: only this rank and one peer take part. */
  HVDTF_SEND,
  HVDTF_RECV
};

/* For a receive: as its peer, and as dimension 0 of an output that it will allocate. */
enum { HVDTF_ANY_SOURCE = -1, HVDTF_ANY_ROWS = -1 };

/* Saved graphs hold these numbers. Up to Product, they are Horovod's. */
enum hvdtf_reduction {
  HVDTF_AVERAGE,
  HVDTF_SUM,
  HVDTF_ADASUM,
  HVDTF_MIN,
  HVDTF_MAX,
  HVDTF_PRODUCT,
  HVDTF_BITWISEAND,
  HVDTF_BITWISEOR,
  HVDTF_BITWISEXOR
};

typedef struct {
  int32_t dtype; /* from hvdtf_dtype() */
  int32_t ndim;
  const int64_t* shape;
  size_t bytes; /* strings are opaque bytes, in any encoding that can be concatenated */
  const void* input;
  void* output; /* null to have it allocated. Allreduce and broadcast of numbers need one, which
 may equal input. Reducescatter takes one. So does a receive, and from Python it needs one.
 The others always allocate */
} hvdtf_tensor;

/* Arrays and texts are copied at submission. The tensors' memory must last until done. */
typedef struct {
  const char* key; /* empty: pair up in call order */
  size_t key_bytes;
  const char* origin; /* the user's file and line, for reports */
  int32_t kind;
  int32_t process_set;
  int32_t reduction;
  int32_t root; /* a rank of the job: the root, or the peer of a send or receive */
  int32_t wire; /* the 16-bit dtype in which wider floats travel, or -1 */
  double prescale;
  double postscale;
  int32_t on_gpu;         /* whether the tensors are in device memory */
  int32_t ends_on_stream; /* GPU: it is done once its work is queued, and `stream` waits for that */
  void* stream; /* GPU: the CUDA stream on which the framework writes and frees the tensors */
  /* GPU, optional: a CUDA event. The request is done once its work is queued, with the event
   * recorded behind that. The caller must keep the memory until the event has passed. */
  void* finished;
  const hvdtf_tensor* tensors;
  size_t tensor_count;
  const char* const* labels; /* texts on which the ranks must agree, such as variable names */
  size_t label_count;
  const int32_t* splits; /* alltoall: each tensor's rows for each member. Null if they are equal */
  size_t split_count;
  int32_t* answer; /* host memory. alltoall: the rows from each member. join: the last rank */
  /* Send and receive. If set, `receipt` gets the peer and then the message's number, which is the
   * same on both ranks. Requests match only if their `reply_to` is equal: such a number, or 0. */
  int64_t* receipt;
  int64_t reply_to;
  int32_t needs_everyone;  /* allgather: fail, rather than take no rows from a joined rank */
  int32_t inline_progress; /* the caller has nothing else to do, so its thread may do the work */

  void* context;
  /* Memory for an output whose size depends on the peers, or null when there is none left.
   * This rank's own rows start at first_row. */
  void* (*allocate)(void* context, size_t tensor, int64_t rows, int64_t first_row, size_t bytes);
  /* Optional. Must not block or call the engine. See hvdtf_notice_cancellation. */
  int (*is_cancelled)(void* context);
  /* Optional, and likewise. Whether a thread waits for it, so that a GPU must not hold it back. */
  int (*is_awaited)(void* context);
  /* Called exactly once, on any thread, possibly before hvdtf_submit returns. */
  void (*done)(void* context, int status, const char* message);
} hvdtf_request;

/* MPI handles are ints in some libraries and pointers in others. */
typedef struct {
  const char* library; /* a loaded shared object that links to libmpi */
  uintptr_t world;
  uintptr_t self;
  uintptr_t byte;
  int32_t any_source;       /* MPI_ANY_SOURCE */
  int32_t source_index;     /* of MPI_SOURCE, in an MPI_Status seen as ints */
  int32_t finalize_at_exit; /* whether calling MPI_Finalize is up to the engine */
} hvdtf_mpi;

/* A process set. Its ranks count from 0, in the order of job_ranks. */
typedef struct {
  int32_t id;
  int32_t size;
  const int32_t* job_ranks; /* ascending */
  int32_t rank;             /* -1 on a rank outside the set, which ignores what follows */
  uintptr_t comm;
  const int32_t* leaders;       /* for each rank, the lowest rank that shares its segment */
  const char* const* hostnames; /* for each rank */
  int32_t largest_host;         /* as given to hvdtf_segment_bytes */
  int32_t has_own_core;         /* whether the machine has at least a core for this rank */
  int32_t segment_fd;           /* hvdtf_segment_bytes() of zeros, or -1 for a rank alone */
} hvdtf_set;

typedef struct {
  hvdtf_set everyone;
  uintptr_t watch_comm;
  int32_t local_rank; /* on the machine, even if its ranks share no segment */
  int32_t local_size;
  double report_seconds;    /* for all three, infinity means never */
  double deadlock_seconds;  /* ends a wait on a silent rank, or of every rank */
  double limit_seconds;     /* ends any wait */
  int32_t launcher_pid;     /* a daemon to end if it outlives an abort, or 0 */
  const char* cuda_library; /* opened at the first request on a GPU */
  const char* nccl_library; /* likewise; empty to do without */
  const char* pack_kernel;  /* PTX */
  /* In an elastic job, each rank's result of hvdtf_open_ucx. A `comm` is then a number below 2^32
   * that differs for each channel. Otherwise null. */
  const char* const* ucx_addresses;
  const size_t* ucx_address_bytes;
} hvdtf_config;

typedef struct {
  int32_t records;
  int32_t file;         /* rank 0: a descriptor for the engine to write and close, or -1 */
  int32_t tells_others; /* rank 0: make the other ranks follow, and wait until they have */
} hvdtf_timeline;

/* One finished request, for the timeline. Times are CLOCK_MONOTONIC nanoseconds. */
typedef struct {
  const char* key;
  size_t key_bytes;
  const char* kind;
  int32_t process_set;
  int32_t peer;      /* of a send or receive, or else -1 */
  int32_t recording; /* counts the times that the timeline has been started */
  uint64_t number;   /* a collective's place in the set's order */
  size_t bytes;
  int64_t called;
  int64_t started;
  int64_t finished;
} hvdtf_record;

/* Functions that return a text return null on success. */

/* Once per process, after MPI_Init. From then on, MPI_Finalize stops and closes the engine. */
const char* hvdtf_adopt_mpi(const hvdtf_mpi* mpi);
/* In place of that, before each hvdtf_start of an elastic job. Gives this rank's address. */
const char* hvdtf_open_ucx(const char* library, int membership, const void** address,
                           size_t* bytes);
/* From now on, writes a zero byte to the descriptor this often, whatever Python is doing. */
void hvdtf_send_heartbeats(int descriptor, double seconds);
size_t hvdtf_segment_bytes(int ranks_here, int largest_host, int hosts);
/* No rank may submit until this has returned on every rank. */
const char* hvdtf_start(const hvdtf_config* config);
/* Likewise, for the requests of that set. */
const char* hvdtf_add_set(const hvdtf_set* set);
const char* hvdtf_remove_set(int id);
const char* hvdtf_set_timeline(const hvdtf_timeline* timeline);
/* While there is a timeline, one thread keeps taking records and writing them back as JSON events.
 * The records last until then. Returns how many there are, or -1 once no more will come. */
long hvdtf_take_records(const hvdtf_record** records);
void hvdtf_write_events(const char* events);
void hvdtf_submit(const hvdtf_request* request);

/* For Python, which cannot be called back cheaply or safely. The request's callbacks are ignored.
 *
 * The allocator stores its answer, since ctypes returns garbage from a callback that raised. Only
 * the engine's own thread calls it, so that no signal handler of a script runs inside the engine.
 */
typedef void (*hvdtf_allocator)(void* context, size_t tensor, int64_t rows, int64_t first_row,
                                void** output);
typedef struct hvdtf_handle hvdtf_handle;
hvdtf_handle* hvdtf_begin(const hvdtf_request* request, hvdtf_allocator allocator);
/* Withdraws the request, unless it is already committed. */
void hvdtf_cancel(hvdtf_handle* handle);
/* The status, or -1 if the request is still pending after this long. */
int hvdtf_wait(hvdtf_handle* handle, double seconds);
const char* hvdtf_message(const hvdtf_handle* handle);
void hvdtf_release(hvdtf_handle* handle);

/* Withdraws every request whose is_cancelled is now true, unless it is already committed. */
void hvdtf_notice_cancellation(void);
/* Ends collectives for the whole job. Committed requests finish; the others fail. */
void hvdtf_stop(void);
/* Fails this host's requests, as when a peer has died. */
void hvdtf_fail(const char* reason);
/* Waits until every rank has stopped, so that a new job can start. */
const char* hvdtf_close(void);
/* Aborts the job after this long, unless the process has ended by then. */
void hvdtf_abort_after(double seconds, int status);
/* Prints the message after this long, unless called again first. Null only cancels. */
void hvdtf_announce_after(double seconds, const char* message);
/* "rank", "local_rank", "local_size", "has_failed", or "has_had_absences" if a collective has run
 * without a rank that had joined; or a process set's "size", "included" or "serial". The serial
 * tells a set from all others that this process has been in. */
enum { HVDTF_QUERY_NOT_RUNNING = -1, HVDTF_QUERY_UNKNOWN_SET = -3 };
int hvdtf_query(const char* what, int process_set);
/* The first and the end of the elements that this rank owns, of a tensor of `count`. It owns all
 * of them if it is outside the set, or no job is running. */
void hvdtf_own_share(int process_set, int64_t count, int64_t range[2]);
void hvdtf_release_shared(void* address);
/* What this rank has sent to agree on an order: messages, then bytes. */
void hvdtf_control_traffic(uint64_t counts[2]);

/* Dtypes go by NumPy's names, plus "bfloat16" and "string". -1 for an unknown name. */
int hvdtf_dtype(const char* name);
/* Why this reduction cannot apply to this dtype. */
const char* hvdtf_check_reduction(int dtype, int reduction);
const char* hvdtf_vector_instructions(void);

/* NCCL's version code, or 0 if the library is missing or too old. */
int hvdtf_nccl_version(const char* library);
/* What one rank contributes to the choice of a GPU transport, and why all ranks' facts rule NCCL
 * out. */
const char* hvdtf_nccl_facts(const char* library, int rank, const char* hostname,
                             const char* bus_id);
const char* hvdtf_nccl_obstacle(const char* const* facts, int ranks);

/* Recycled memory for large outputs, aligned to a page. Null when there is none left. */
void* hvdtf_pool_take(size_t bytes);
void hvdtf_pool_return(void* buffer);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
