"""Training that resumes: mpirun -np 2 python examples/supervisor.py --logdir checkpoints"""

import task
import tensorflow.compat.v1 as tf

import hvd_tf as hvd

parser = task.parser()
parser.add_argument("--logdir", required=True)
parser.add_argument("--save-seconds", type=float, default=60)
arguments = parser.parse_args()
tf.disable_eager_execution()
hvd.init()

train_set, test_set = task.load(arguments.data)
inputs = tf.placeholder(tf.float32, [None, train_set[0].shape[1]]), tf.placeholder(tf.int64, [None])
loss, is_right = task.model(*inputs)
global_step = tf.train.get_or_create_global_step()
train = hvd.DistributedOptimizer(tf.train.AdamOptimizer(0.003)).minimize(loss, global_step)

supervisor = hvd.Supervisor(logdir=arguments.logdir, save_model_secs=arguments.save_seconds)
with supervisor.managed_session() as session:
    start = session.run(global_step)
    if supervisor.is_chief:
        print(f"starting from step {start}", flush=True)
    batches = task.batches(train_set, hvd.rank(), hvd.size(), seed=start)
    for step in range(start + 1, arguments.steps + 1):
        _, value = session.run([train, loss], {inputs: next(batches)})
        if supervisor.is_chief and step % 100 == 0:
            print(f"step {step} on {hvd.size()} ranks: loss {value:.4f}", flush=True)
    if supervisor.is_chief:
        supervisor.stop()  # so that its thread is not saving at the same time
        supervisor.saver.save(session, supervisor.save_path, global_step)
        print(f"test accuracy: {session.run(is_right, {inputs: test_set}).mean():.4f}")
