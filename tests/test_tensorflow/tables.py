"""A small click-through model, built with sharded tables or with plain TensorFlow."""

import numpy as np
import tensorflow as tf
from harness.graphs import v1
from numpy.testing import assert_allclose

import hvd_tf as hvd

WIDTH, STEPS, EXAMPLES = 3, 4, 12
FIRST = {
    name: np.random.RandomState(rows).normal(size=(rows, WIDTH)).astype(np.float32)
    for name, rows in [("users", 23), ("tags", 7)]
}
WEIGHT = np.float32([0.5, -1.0, 0.25])


def batch(step, ranks=None):
    """The examples of these ranks, or of this one. In step 1, the last rank has none."""
    random = np.random.RandomState(step)
    users = (random.zipf(1.3, (EXAMPLES, 2)) - 1) % len(FIRST["users"])
    tags = random.randint(-3, len(FIRST["tags"]), (EXAMPLES, 3))  # a negative one is absent
    labels = random.normal(size=EXAMPLES).astype(np.float32)
    owners = random.randint(max(1, hvd.size() - (step == 1)), size=EXAMPLES)
    chosen = np.isin(owners, [hvd.rank()] if ranks is None else ranks)
    return users[chosen], tags[chosen], labels[chosen]


def whole_batch(*steps):
    return [np.concatenate(x) for x in zip(*(batch(step, range(hvd.size())) for step in steps))]


def placeholders():
    shapes = [(tf.int64, [None, 2]), (tf.int64, [None, 3]), (tf.float32, [None])]
    return tuple(v1.placeholder(*each) for each in shapes)


class PlainTable(tf.Module):
    def __init__(self, rows, width, initializer, name):
        super().__init__()
        self.variable = v1.Variable(initializer, name=name, use_resource=True)

    def __call__(self, ids, combiner=None, weights=None):
        if combiner:
            return v1.nn.safe_embedding_lookup_sparse(self.variable, ids, weights, combiner)
        return tf.gather(self.variable, ids)


class Model(tf.Module):
    """Over all ranks, the mean of its losses is that of the plain one on the whole batch."""

    def __init__(self, is_sharded, ranks=None, shift=0):
        super().__init__()
        kind = hvd.ShardedEmbedding if is_sharded else PlainTable
        self.users, self.tags = (kind(len(x), WIDTH, x + shift, name) for name, x in FIRST.items())
        self.weight = v1.Variable(WEIGHT + shift, name="weight", use_resource=True)
        self.factor = (ranks or hvd.size()) if is_sharded else 1
        self.weights = [self.users.variable, self.tags.variable, self.weight]

    def loss(self, users, tags, labels):
        places = tf.where(tags >= 0)
        ids = tf.SparseTensor(places, tf.gather_nd(tags, places), tf.shape(tags, out_type=tf.int64))
        weights = tf.SparseTensor(places, tf.cast(places[:, 1] + 1, tf.float32), ids.dense_shape)
        vectors = tf.reduce_prod(self.users(users), 1) + self.tags(ids, "sqrtn", weights)
        errors = tf.reduce_sum(vectors * self.weight, 1) - labels
        return tf.reduce_sum(errors**2) * self.factor / EXAMPLES


def assert_parts(model, own, wholes):
    """Takes the values of ``weights`` of a sharded model, and of a plain one."""
    for table, part, whole in zip([model.users, model.tags], own, wholes):
        assert len(part) <= len(whole) // hvd.size() + 1
        assert_allclose(part, whole[table.own_rows], rtol=2e-4, atol=2e-5)
    assert_allclose(own[2], wholes[2], rtol=2e-4, atol=2e-5)


def tensors_in(checkpoint):
    reader = tf.train.load_checkpoint(str(checkpoint))
    names = [x for x in reader.get_variable_to_shape_map() if "OBJECT_GRAPH" not in x]
    return {name: reader.get_tensor(name) for name in names}


def assert_same_checkpoint(ours, plain):
    ours, plain = tensors_in(ours), tensors_in(plain)
    assert sorted(ours) == sorted(plain)
    for name in [x for x in plain if "OBJECT_CONFIG" not in x]:
        assert_allclose(ours[name], plain[name], rtol=2e-4, atol=2e-5, err_msg=name)
