"""What differs between the families of Keras in a model's metrics and its evaluation."""

from typing import Any, List

from hvd_tf._keras.compat import keras_of, keras_of_class

# In this order: Keras 2.15, tf.keras of 1.15, and Keras 3 before it has seen any batch.
_NO_DATA = ("input data to be non-empty", "Empty training data", "has not yet been built")


def averages_loss_itself(model: Any) -> bool:
    """Before ``test_step``, no metric holds the loss: each batch logs its own, and its size."""
    return not hasattr(model, "test_step")


def of_model(model: Any) -> List[Any]:
    if averages_loss_itself(model):  # there, `metrics` lacks the losses of several outputs
        return model._get_training_eval_metrics()
    return list(model.metrics)


def parts_of(metric: Any) -> List[Any]:
    """Keras 3 holds all compiled metrics in one."""
    is_holder = type(metric).__name__ == "CompileMetrics" and is_keras_own(type(metric))
    return list(metric.metrics) if is_holder else [metric]


def is_keras_own(kind: type) -> bool:
    return keras_of_class(kind).owns(kind)


def weights_of(metric: Any) -> List[Any]:
    return metric.variables if keras_of(metric).is_3 else metric.weights


def reset(metric: Any) -> None:
    metric.reset_state() if hasattr(metric, "reset_state") else metric.reset_states()


def says_no_data(error: ValueError) -> bool:
    return any(words in str(error) for words in _NO_DATA)
