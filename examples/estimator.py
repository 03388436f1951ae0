"""Estimator, up to TensorFlow 2.15: mpirun -np 2 python examples/estimator.py --logdir model

The ranks have unequal shares of the data. They train, evaluate together, and export the model.
Run it again, and it goes on from the last checkpoint until it has taken --steps steps.
"""

import numpy as np
import task
import tensorflow.compat.v1 as tf

import hvd_tf as hvd

parser = task.parser()
parser.add_argument("--logdir", required=True)
parser.add_argument("--epochs", type=int, default=30, help="the most that one run takes")
parser.add_argument("--save-seconds", type=float, default=60)
arguments = parser.parse_args()
hvd.init()
train_set, test_set = task.load(arguments.data)


def model_fn(features: tf.Tensor, labels: tf.Tensor, mode: str) -> object:
    logits = task.network(features)
    probabilities = tf.nn.softmax(logits)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"probabilities": probabilities})
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {
            "accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1)),
            "auc": tf.metrics.auc(tf.one_hot(labels, 10), probabilities),
        }
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    optimizer = hvd.DistributedOptimizer(tf.train.AdamOptimizer(0.003))
    train = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)


def share_of(examples: task.Examples) -> tf.data.Dataset:
    """Rank 1 gets twice as many examples as rank 0, rank 2 three times as many, and so on."""
    owners = np.repeat(np.arange(hvd.size()), np.arange(1, hvd.size() + 1))
    is_mine = np.resize(owners, len(examples[1])) == hvd.rank()
    images, labels = (array[is_mine] for array in examples)
    # From a generator, since a constant would put the data into every saved graph.
    return tf.data.Dataset.from_generator(
        lambda: [(images, labels)], (tf.float32, tf.int64), (images.shape, labels.shape)
    ).unbatch()


def train_input() -> tf.data.Dataset:
    return share_of(train_set).shuffle(10_000).repeat(arguments.epochs).batch(32)


def test_input() -> tf.data.Dataset:
    return share_of(test_set).batch(128)


def serving_input() -> object:
    images = tf.placeholder(tf.float32, [None, train_set[0].shape[1]])
    return tf.estimator.export.TensorServingInputReceiver(images, images)


if hvd.rank() == 0:
    tf.logging.set_verbosity(tf.logging.INFO)  # Estimator logs its progress
config = hvd.run_config(model_dir=arguments.logdir, save_checkpoints_secs=arguments.save_seconds)
estimator = tf.estimator.Estimator(model_fn, config=config)
train_hooks = [hvd.BroadcastGlobalVariablesHook(0), hvd.JoinHook()]
test_hooks = [hvd.CombineMetricsHook()]
exporter = tf.estimator.LatestExporter("latest", serving_input)
results, _ = tf.estimator.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(train_input, arguments.steps, train_hooks),
    tf.estimator.EvalSpec(test_input, steps=None, hooks=test_hooks, exporters=exporter),
)
if results is None:  # an earlier run has taken all the steps
    results = estimator.evaluate(test_input, hooks=test_hooks)
if hvd.rank() == 0:
    print(f"step {results['global_step']}, exported to {arguments.logdir}/export/latest")
    print(f"test accuracy: {results['accuracy']:.4f}, test AUC: {results['auc']:.6f}")
