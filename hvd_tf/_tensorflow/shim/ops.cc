// The one translation unit of the TensorFlow ops. Each header below defines an op and its kernel.
// Saved graphs hold their names and attributes: add to them, with defaults, but never rename or
// remove one.

#include "allgather.h"
#include "allreduce.h"
#include "alltoall.h"
#include "barrier.h"
#include "broadcast.h"
#include "countdown.h"
#include "join.h"
#include "queries.h"
#include "reducescatter.h"
#include "send_receive.h"
#include "shares.h"
#include "table_ids.h"
#include "table_rows.h"
