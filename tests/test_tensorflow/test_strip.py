"""A stripped graph computes what a job of one rank does, with TensorFlow alone."""

import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from harness.graphs import control_flow, session, v1
from harness.launch import TESTS
from harness.ranks import on

import hvd_tf as hvd
from hvd_tf._tensorflow.export import saved_files

SAVED = TESTS / "saved"
OURS = 'op: "HvdTf'


def everything(x):
    scaled = dict(op=hvd.Sum, prescale_factor=0.3, postscale_factor=7)
    kinds = [tf.cast(x * 10, dtype) for dtype in (tf.int32, tf.float16, tf.float64, tf.complex64)]
    gathered = hvd.allgather(x)
    with tf.control_dependencies([hvd.barrier()]):
        numbers = [hvd.rank_op(), hvd.size_op(), hvd.local_size_op(), hvd.process_set_included_op()]
    results = [
        *hvd.grouped_allreduce(kinds, **scaled),
        hvd.allreduce(x, compression=hvd.Compression.fp16),
        hvd.reducescatter(x, postscale_factor=2),
        hvd.broadcast(x, 0),
        hvd.alltoall(x),
        *hvd.alltoall(x, [2]),
        gathered,
        *tf.gradients(gathered * gathered, x),
        *numbers,
    ]
    return tf.concat([tf.reshape(tf.cast(tf.abs(y), tf.float64), [-1]) for y in results], 0)


def twice(body, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, body(x)), [0, x])[1]


@on(1)
@pytest.mark.parametrize("flow", [1, 2])
def test_every_op_everywhere(flow):
    def halve(x):
        return hvd.allreduce(x, prescale_factor=0.5) + tf.cast(hvd.size_op(), x.dtype)

    feeds = {"x:0": np.linspace(0.1, 9, 6).reshape(3, 2)}
    with session() as s, control_flow(flow):
        x = v1.placeholder(tf.float32, [3, 2], "x")
        outputs = [everything(x), tf.function(everything, autograph=False)(x)]
        outputs.append(twice(lambda y: twice(halve, y), x))
        outputs += [tf.cond(x[0, 0] > edge, lambda: halve(x), lambda: x) for edge in (0, 1)]
        with tf.control_dependencies(outputs):
            outputs.append(hvd.join())
        expected, graph = s.run(outputs, feeds), s.graph.as_graph_def()
    before = graph.SerializeToString(deterministic=True)
    stripped = hvd.strip_collectives(graph)
    assert graph.SerializeToString(deterministic=True) == before
    assert OURS in str(graph) and OURS not in str(stripped)
    with session() as s:
        tf.import_graph_def(stripped, name="")
        for actual, wanted in zip(s.run([y.name for y in outputs], feeds), expected):
            np.testing.assert_allclose(actual, wanted, 2e-7)  # Grappler merges the two factors


SERVE = """
import json, sys
sys.modules["hvd_tf"] = None
import tensorflow.compat.v1 as tf
folder, answers = sys.argv[1], []
try:
    with tf.Graph().as_default():
        tf.train.import_meta_graph(f"{folder}/in.meta")
except (KeyError, tf.errors.NotFoundError) as error:
    assert "HvdTf" in str(error)
else:
    sys.exit("the original loads, so this shows nothing")
for name in ("out.meta", "out.pb", "out.pbtxt", "out"):
    with tf.Session(graph=tf.Graph()) as session:
        if name == "out":
            tf.saved_model.load(session, ["serve"], f"{folder}/out")
        elif name == "out.meta":
            tf.train.import_meta_graph(f"{folder}/{name}").restore(session, f"{folder}/in")
        else:
            from google.protobuf import text_format
            data = open(f"{folder}/{name}", "rb").read()
            graph = tf.GraphDef.FromString(data) if name == "out.pb" else tf.GraphDef()
            tf.import_graph_def(graph if graph.node else text_format.Parse(data, graph), name="")
            session.run("save/restore_all", {"save/Const:0": f"{folder}/in"})
        answers.append(session.run("y:0", {"x:0": [[1, 2]]}).tolist())
if not tf.__version__.startswith("1"):
    module = tf.saved_model.load_v2(f"{folder}/module_out")
    answers.append(module.f([[1.0, 2.0]]).numpy().tolist())
print(json.dumps(answers))
"""


def digests(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


@on(2)
def test_saved_files_serve_without_us(tmp_path):
    with session() as s:
        x = v1.placeholder(tf.float32, [None, 2], "x")
        weight = v1.get_variable("weight", initializer=[[1.0], [1.0]])
        centered = tf.function(lambda x: x - hvd.allreduce(x) / 2, autograph=False)(x)
        y = tf.identity(centered @ weight, "y")
        train = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.5)).minimize(y)
        s.run(weight.initializer)
        s.run(train, {x: [[hvd.rank() * 4, 2]]})
        if hvd.rank() != 0:
            return
        v1.train.Saver().save(s, str(tmp_path / "in"))
        for name in ("in.pb", "in.pbtxt"):
            tf.io.write_graph(s.graph, str(tmp_path), name, as_text=name.endswith("txt"))
        v1.saved_model.simple_save(s, str(tmp_path / "model"), {"x": x}, {"y": y})
    pairs = [(f"in.{end}", f"out.{end}") for end in ("meta", "pb", "pbtxt")] + [("model", "out")]
    if tf.__version__ >= "2":
        module = tf.Module()
        module.weight = tf.Variable([[0.25], [0.25]])
        signature = [tf.TensorSpec([None, 2])]
        module.f = tf.function(lambda x: hvd.allreduce(x) @ module.weight, signature)
        tf.saved_model.save(module, str(tmp_path / "module"))
        pairs.append(("module", "module_out"))
    before = digests(tmp_path)
    for source, target in pairs:
        assert saved_files.strip(tmp_path / source, tmp_path / target) > 0
    assert before.items() <= digests(tmp_path).items()
    serve = [sys.executable, "-c", SERVE, tmp_path]
    result = subprocess.run(serve, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    # The weights are now 0.5 and 0.5.
    assert json.loads(result.stdout) == [[[0.75]]] * len(pairs)

    (data,) = (tmp_path / "model" / "variables").glob("*.data-*")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ValueError, match="variables is damaged"):
        saved_files.strip(tmp_path / "model", tmp_path / "again")


def test_bad_input(tmp_path):
    whole = (SAVED / "0.1.meta").read_bytes()
    orphan = b'node { name: "a" op: "Identity" input: "b" }'
    for name, contents, words in [
        ("cut.meta", whole[: len(whole) // 2], "is damaged, or is not a MetaGraphDef"),
        ("empty.pb", b"", "holds no graph"),
        ("meta.pb", whole, "is damaged"),
        ("words.pbtxt", b"hello", "is not a GraphDef"),
        ("orphan.pbtxt", orphan, "'a' needs 'b'"),
    ]:
        (tmp_path / name).write_bytes(contents)
        with pytest.raises(ValueError, match=f"{name}.*{words}|{name} {words}"):
            saved_files.strip(tmp_path / name, tmp_path / "out")
    with pytest.raises(ValueError, match="not a SavedModel"):
        saved_files.strip(SAVED, tmp_path / "out")
    assert len(list(tmp_path.iterdir())) == 5
    with pytest.raises(TypeError, match="Expected a GraphDef"):
        hvd.strip_collectives(tf.Graph())


@pytest.mark.legs("tf1.15", "latest")
def test_the_command(tmp_path):
    def strip(target):
        command = [sys.executable, "-m", "hvd_tf", "strip", source, target]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    source = shutil.copy(SAVED / "all_ops.meta", tmp_path)
    assert "of hvd_tf's ops replaced" in strip(tmp_path / "out.meta").stdout
    assert OURS not in str(v1.MetaGraphDef.FromString((tmp_path / "out.meta").read_bytes()))
    refusal = strip(source)
    assert refusal.returncode == 1 and "is the input" in refusal.stderr
