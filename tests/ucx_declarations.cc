// Compiles only if the engine's declarations agree with UCX's headers.

#include <ucp/api/ucp.h>

#include <type_traits>

#include "carrier/ucx_api.h"

using namespace hvdtf::ucx;

template <class Ours, class Theirs>
constexpr bool is_alike() {
  if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>) {
    return std::is_same_v<Ours, Theirs>;
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
  }
}

template <class R, class... Ours, class S, class... Theirs>
constexpr bool is_same_call(R (*)(Ours...), S (*)(Theirs...)) {
  return is_alike<R, S>() && (is_alike<Ours, Theirs>() && ...);
}

#define X(name, result, ...) \
  static_assert(is_same_call((result (*)(__VA_ARGS__)) nullptr, &::name), #name);
HVDTF_UCX_CALLS(X)

#define SAME(ours, theirs) static_assert(static_cast<long>(ours) == static_cast<long>(theirs))
SAME(kInProgress, UCS_INPROGRESS);
SAME(kLastError, UCS_ERR_LAST);
SAME(ContextParams().mask, UCP_PARAM_FIELD_FEATURES);
SAME(ContextParams().features, UCP_FEATURE_TAG);
SAME(offsetof(ContextParams, features), offsetof(ucp_params_t, features));
SAME(WorkerParams().mask, UCP_WORKER_PARAM_FIELD_THREAD_MODE);
SAME(WorkerParams().thread_mode, UCS_THREAD_MODE_SERIALIZED);
SAME(offsetof(WorkerParams, thread_mode), offsetof(ucp_worker_params_t, thread_mode));
SAME(EndpointParams().mask, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                UCP_EP_PARAM_FIELD_ERR_HANDLER);
SAME(EndpointParams().error_mode, UCP_ERR_HANDLING_MODE_PEER);
SAME(offsetof(EndpointParams, address), offsetof(ucp_ep_params_t, address));
SAME(offsetof(EndpointParams, error_mode), offsetof(ucp_ep_params_t, err_mode));
SAME(offsetof(EndpointParams, on_error), offsetof(ucp_ep_params_t, err_handler.cb));
SAME(offsetof(EndpointParams, argument), offsetof(ucp_ep_params_t, err_handler.arg));
SAME(RequestParams::kHasFlags, UCP_OP_ATTR_FIELD_FLAGS);
SAME(RequestParams::kForceClose, UCP_EP_CLOSE_FLAG_FORCE);
SAME(offsetof(RequestParams, flags), offsetof(ucp_request_param_t, flags));
SAME(offsetof(MessageInfo, bytes), offsetof(ucp_tag_recv_info_t, length));
SAME(sizeof(MessageInfo), sizeof(ucp_tag_recv_info_t));
