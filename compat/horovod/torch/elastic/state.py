from hvd_tf.torch.elastic import (
    StateHandler,
    TorchState,
    get_handler_registry,
    set_handler_registry,
)
