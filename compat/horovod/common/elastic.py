from hvd_tf._core.elastic.state import ObjectState, State
