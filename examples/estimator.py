"""Estimator, up to TensorFlow 2.15: mpirun -np 2 python examples/estimator.py --logdir model"""

import task
import tensorflow.compat.v1 as tf

import hvd_tf as hvd

parser = task.parser()
parser.add_argument("--logdir", required=True)
parser.add_argument("--save-seconds", type=float, default=60)
arguments = parser.parse_args()
hvd.init()
train_set, test_set = task.load(arguments.data)


def model_fn(features: tf.Tensor, labels: tf.Tensor, mode: str) -> object:
    loss, is_right = task.model(features, labels)
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {"accuracy": tf.metrics.mean(is_right)}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    optimizer = hvd.DistributedOptimizer(tf.train.AdamOptimizer(0.003))
    train = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)


def train_input() -> tf.data.Dataset:
    return tf.data.Dataset.from_generator(
        lambda: task.batches(train_set, hvd.rank(), hvd.size()),
        (tf.float32, tf.int64),
        ([None, train_set[0].shape[1]], [None]),
    )


if hvd.rank() == 0:
    tf.logging.set_verbosity(tf.logging.INFO)  # Estimator logs its progress
config = hvd.run_config(model_dir=arguments.logdir, save_checkpoints_secs=arguments.save_seconds)
estimator = tf.estimator.Estimator(model_fn, config=config)
estimator.train(train_input, [hvd.BroadcastGlobalVariablesHook(0)], max_steps=arguments.steps)
if hvd.rank() == 0:
    results = estimator.evaluate(lambda: tf.data.Dataset.from_tensors(test_set))
    print(f"test accuracy: {results['accuracy']:.4f}")
