"""Training with a plain Session: mpirun -np 2 python examples/session.py"""

import task
import tensorflow.compat.v1 as tf

import hvd_tf as hvd

arguments = task.parser().parse_args()
tf.disable_eager_execution()
hvd.init()

train_set, test_set = task.load(arguments.data)
inputs = tf.placeholder(tf.float32, [None, train_set[0].shape[1]]), tf.placeholder(tf.int64, [None])
loss, is_right = task.model(*inputs)
train = hvd.DistributedOptimizer(tf.train.AdamOptimizer(0.003)).minimize(loss)

with tf.Session(config=hvd.session_config()) as session:
    session.run(tf.global_variables_initializer())
    session.run(hvd.broadcast_global_variables(0))
    batches = task.batches(train_set, hvd.rank(), hvd.size())
    for step in range(1, arguments.steps + 1):
        _, value = session.run([train, loss], {inputs: next(batches)})
        if hvd.rank() == 0 and step % 100 == 0:
            print(f"step {step} on {hvd.size()} ranks: loss {value:.4f}", flush=True)
    if hvd.rank() == 0:
        print(f"test accuracy: {session.run(is_right, {inputs: test_set}).mean():.4f}")
