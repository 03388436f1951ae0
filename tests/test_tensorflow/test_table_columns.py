"""Canned Estimators with hvd.embedding_column, against TensorFlow's own column in one process."""

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import v1
from harness.ranks import on
from numpy.testing import assert_allclose

import hvd_tf as hvd
from test_tensorflow.tables import FIRST, WIDTH, assert_same_checkpoint, whole_batch

pytestmark = [
    pytest.mark.legs("tf1.15", "tf2.15"),
    pytest.mark.skipif(not hasattr(tf, "estimator"), reason="2.15 was the last with Estimator"),
]
COLUMNS = tf.feature_column


def columns(embedding_column):
    return [
        embedding_column(
            COLUMNS.categorical_column_with_identity(name, len(first)),
            WIDTH,
            initializer=v1.constant_initializer(first),
            max_norm=1.5,
        )
        for name, first in FIRST.items()
    ]


def input_fn(steps, share=slice(None)):
    users, tags, labels = (np.stack(x)[:, share] for x in zip(*map(whole_batch, steps)))
    features = dict(users=users, tags=np.maximum(tags, -1))
    return lambda: tf.data.Dataset.from_tensor_slices((features, labels))


def estimator(folder, is_sharded, **config):
    def optimizer():
        is_1 = tf.__version__ < "2"
        plain = (
            v1.train.MomentumOptimizer(0.05, 0.9)
            if is_1
            else tf.keras.optimizers.legacy.SGD(0.05, 0.9)
        )
        return hvd.DistributedOptimizer(plain, "SGD") if is_sharded else plain

    make_config = hvd.run_config if is_sharded else tf.estimator.RunConfig
    return tf.estimator.DNNRegressor(
        [],
        columns(hvd.embedding_column if is_sharded else COLUMNS.embedding_column),
        optimizer=optimizer,
        config=make_config(str(folder), tf_random_seed=1, **config),
        loss_reduction="sum_over_batch_size"
        if tf.__version__ >= "2"
        else "weighted_sum_over_batch_size",
    )


@on(2)
def test_a_canned_estimator_from_training_to_export(tmp_path):
    """The ranks share no disk. They resume from one process's checkpoint, so the weights match."""
    mine = slice(hvd.rank(), None, 2)
    folder = tmp_path / str(hvd.rank())
    plain = estimator(folder / "plain", False).train(input_fn([0]))
    tf.io.gfile.makedirs(str(folder / "ours"))
    for path in (folder / "plain").glob("*") if hvd.rank() == 0 else []:
        if path.is_file():
            (folder / "ours" / path.name).write_bytes(
                path.read_bytes().replace(b"/plain/", b"/ours/")
                if path.name == "checkpoint"
                else path.read_bytes()
            )
    plain.train(input_fn([1, 2, 3]))

    ours = estimator(folder / "ours", True, save_checkpoints_steps=2)
    uneven = input_fn([5, 6, 7] if hvd.rank() else [4])
    results, _ = tf.estimator.train_and_evaluate(
        ours,
        tf.estimator.TrainSpec(
            input_fn([1, 2, 3], mine), hooks=[hvd.BroadcastGlobalVariablesHook(0)]
        ),
        tf.estimator.EvalSpec(uneven, None, hooks=[hvd.CombineMetricsHook()], throttle_secs=0),
    )
    assert_same_checkpoint(ours.latest_checkpoint(), plain.latest_checkpoint())
    expected = plain.evaluate(input_fn([4, 5, 6, 7]))["average_loss"]
    assert_allclose(results["average_loss"], expected, rtol=1e-4)
    if hvd.rank() == 1:
        return

    assert_allclose(ours.evaluate(input_fn([4, 5, 6, 7]))["average_loss"], expected, rtol=1e-4)
    inputs = lambda: {x: v1.placeholder(tf.int64, [None, 1], x) for x in FIRST}  # noqa: E731

    def receiver():
        features = inputs()
        return tf.estimator.export.ServingInputReceiver(features, features)

    predictions = []
    for each in ours, plain:
        export = each.export_saved_model(str(folder / "export"), receiver)
        with tf.Graph().as_default(), v1.Session(config=hvd.session_config()) as s:
            signature = v1.saved_model.load(s, ["serve"], export).signature_def["predict"]
            assert not [op for op in s.graph.get_operations() if "Hvd" in op.type]
            feeds = {"users:0": [[0], [22]], "tags:0": [[6], [0]]}
            predictions.append(s.run(signature.outputs["predictions"].name, feeds))
    assert_allclose(*predictions, rtol=1e-4)


@on(2)
def test_keras_files_of_a_graph_with_columns(tmp_path):
    def build(embedding_column):
        inputs = {name: tf.keras.Input([1], dtype="int64", name=name) for name in FIRST}
        features = v1.keras.layers.DenseFeatures(columns(embedding_column))
        return tf.keras.Model(inputs, features(inputs))

    ours, plain = (str(tmp_path / f"{name} {hvd.rank()}") for name in ("ours", "plain"))
    with tf.Graph().as_default(), v1.Session(config=hvd.session_config()) as s:
        build(COLUMNS.embedding_column).save_weights(plain)
        model = build(hvd.embedding_column)
        s.run(v1.global_variables_initializer())
        with pytest.raises(ValueError, match="ShardedEmbedding '.*' cannot be saved to .*h5"):
            model.save_weights(f"{ours}.h5")
        with hvd.saving_tables():
            model.save_weights(ours)
    assert_same_checkpoint(ours, plain)


@on(2)
def test_an_input_layer_that_loads_its_table(tmp_path):
    with tf.Graph().as_default(), v1.Session(config=hvd.session_config()) as s:
        v1.Variable(FIRST["users"], name="trained")
        s.run(v1.global_variables_initializer())
        path = v1.train.Saver().save(s, str(tmp_path / str(hvd.rank())))
        users = COLUMNS.categorical_column_with_identity("users", 23)
        column = hvd.embedding_column(users, WIDTH, "sum", None, path, "trained")
        vectors = v1.feature_column.input_layer(
            {"users": tf.constant([[22, -1], [3, 4]])}, [column]
        )
        s.run(v1.global_variables_initializer())
        assert_allclose(s.run(vectors), [FIRST["users"][22], FIRST["users"][3:5].sum(0)], rtol=1e-6)
