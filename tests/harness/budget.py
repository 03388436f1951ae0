"""What CI and plain scripts/test have time for. `.ci/run --all` runs the rest as well.

A pattern is searched for in a test's id, as in `tests/test_engine/test_x.py::test_y[on:2-int8]`.
"""

import re

from harness import legs

# The first row that matches names the legs on which CI runs a test. Code that differs between
# versions of TensorFlow or Keras must keep a test on each of their legs.
_IN_CI = [
    # On no leg: slow variants of tests that stay, and checks of the test tools.
    (r"test_tensorflow/.*\[on:4\b", []),
    (r"test_an_mnist_format_folder|test_resuming_after_faults\[supervisor", []),
    (r"test_an_installed_copy_trains\[git|test_chaos\[3\]|test_every_host_takes_an_equal", []),
    (r"test_memory_is_flat.*changes_shapes", []),
    (r"test_the_doubles_catch_a_broken_engine|test_a_rehearsal_from_only", []),
    (r"test_engine/test_gpu.py::test_(every_collective_and_dtype\[staged|info\[env[12])", []),
    (r"test_lightning.py::test_(\d_\w+\[1\]|a_classifier_learns\[(4-1|5-.)\])", []),
    (r"test_lightning.py::test_(the_example$|a_script_for_ray_lightning.*under Tune)", []),
    (r"test_failures_reach_the_driver.*num_workers", []),
    (r"test_lightning.py::test_([278]_|a_classifier_learns|one_workers_exception)", []),
    (r"test_a_fault_ends_the_job_and_is_named\[(hook-(exception|finish)|ddp-finish)", []),
    (r"test_a_busy_rank_gets_a_notice|test_two_executors_at_once|test_a_hundred_resets", []),
    (r"test_every_collective_and_dtype\[NCCL (2.4|too old)|test_memory_runs_out\[1\+1", []),
    (r"test_keras/test_sharding.py.*\[on:1\b", []),
    (r"test_tensors_over_2_gib|test_resuming_after_faults|test_session\[2\+1", []),
    (r"test_mpi_never_writes_to_the_output_of_a_failed_call\[1\+1\+1|test_run\[1\]", []),
    (r"test_(idle_and_waiting_ranks_are_quiet|a_busy_root_gets_a_notice_at_most)\[1\+2", []),
    (r"test_a_script_grows_and_loses_rank_0\[sharded|test_one_rank_has_an_extra.*\[1\+1", []),
    (r"test_a_random_mix_of_collectives\[1\+1\+1\+1\+1|test_a_rank_is_frozen\[2-1\+2", []),
    (r"test_sigterm_reaches_every_rank\[ssh|test_the_report_of_many_unreachable|64 hosts", []),
    (r"test_an_elastic_job_starts_a_worker_on_every_host", []),
    (r"test_ranks_that_outlast_the_limit|test_other_features_in_levels", []),
    (r"test_hosts_and_their_gpus|test_init_under_torchrun_on_two_hosts", []),
    (r"test_a_batch_that_always_kills.*SIGKILL", []),
    (
        r"test_trainers.py::test_(hugging|lightning)|test_ray/test_train.py|test_compile.*inductor",
        [],
    ),
    (r"test_trainers.py::test_(an_mpi|accelerate)|module_has_wrapped|test_pytorchs_tests", []),
    (r"test_a_subprocess_under_torchrun|test_the_subprocesses_of_a_process_without", []),
    (r"test_a_compiled_program(?!.*on:2-1\])|test_compiled_autograd.*ddp", []),
    (r"test_recipes.py.*(our_supervisor|after_its_update|accumulating_helper|staged_fit)", []),
    (r"test_recipes.py.*step-1-8|test_max_restarts_starts_a_script", []),
    (r"test_recipes.py::(test_fit_takes|.*\[(run_config|standalone_fit)\])", []),
    (r"test_a_loss_scaler_that_is_restored_before|before_it_is_wrapped.*-False-", []),
    (r"test_sharded_tables_resume|test_elastic/test_tables.py::test_an_elastic", []),
    (r"test_saving_and_resuming\[.*(recipe|by_hand)|other_sizes\[on:1|the_rules_of_contrib", []),
    (r"test_recipes.py::test_(a_fit_that_cannot|a_hook_that_feeds|a_round_of|an_accumulated)", []),
    (r"test_recipes.py::test_(an_estimator_skips|a_death.*monitored|rank_0.*supervisor)", []),
    (r"test_train_and_evaluate_on_uneven_input.*root last", []),
    (r"test_ray.py::test_a_graph_trains|test_a_busy_root_gets_a_notice_at_most", []),
    (r"test_keras/test_slow_links.py::test_a_rank_with_less.*-2\]|test_chaos\[2\+1\+1", []),
    # On tf1.15, where TensorFlow's import is the cheapest by far.
    (r"test_tensorflow/test_examples.py::test_(session|without_mpirun|graphs.*\[3)", ["tf1.15"]),
    (r"test_tensorflow/test_slow_links.py::test_(?!an_e|a_session)", ["tf1.15"]),
    (r"test_tensorflow/test_tables.py::test_(each|options)", ["tf1.15"]),
    (r"test_table_checkpoints.py::test_(?!a_checkpoint_of|a_save_that|a_warm)", ["tf1.15"]),
    (r"test_table_restores.py.*\[on:3", ["tf1.15"]),
    (r"test_tables.py::test_(clipping|refusals|ordinary)", ["tf1.15", "latest"]),
    (r"test_a_plain_session_loses_a_rank", ["tf1.15"]),
    (r"test_static_sets_and_communicators|test_a_stall_report_names_only_members", ["tf1.15"]),
    (r"test_strip.py::test_the_command|test_the_manuals_job", ["tf1.15"]),
    (r"test_install.py::test_(first_use|a_read_only_cache)", ["tf1.15"]),
    (r"test_elastic/test_tensorflow.py.*\[(keras|tensorflow)\]", ["tf1.15"]),
    (r"test_recipes.py::test_a_plain_session", ["latest"]),
    (r"test_recipes.py::test_fit_loses", ["latest"]),
    (r"test_recipes.py|test_a_helpers_checkpoints_follow", ["tf1.15"]),
    (r"test_a_rank_leaves_while_others_train|test_a_canned_estimator", ["tf1.15"]),
    (r"test_a_horovod_script_runs_unchanged", ["tf1.15", "tf2.15"]),
    (r"test_examples.py::test_keras$", ["latest"]),
    (r"test_the_shim_compiles_without_warnings\[shim", ["latest"]),
    (r"test_memory_is_flat", ["tf1.15"]),  # the leg of the `alone` marker
    # The library matters here, and not the framework. Open MPI gets the layouts of several hosts,
    # and MPICH the others.
    (r"test_a_report_sees_through_autograph", ["tf1.15", "latest"]),
    (r"test_a_random_mix_of_collectives\[(7|2\+1)\]", ["latest"]),
    (r"test_(engine/test_(faults|engine|bitwise)|core/test_timeline).py.*\d\+\d", ["tf1.15"]),
    (r"test_(engine/test_(faults|engine|bitwise)|core/test_timeline).py", ["latest"]),
    (r"test_tensorflow/test_(allreduce|broadcast\w+|errors|sessions).py.*\[on:2\+1", ["tf1.15"]),
    (r"test_tensorflow/test_(estimator|generated_programs).py.*\[on:2\+1", ["tf1.15", "latest"]),
    (r"test_(tensorflow|keras|core)/.*\[on:\d\+", ["latest"]),
    # The oldest and the newest TensorFlow stand for the one between them.
    (r"\[on:1[]-]", ["tf1.15", "latest", "torch"]),
    (r"test_(graph_identity|sharding_own_copy|strip|objects).py", ["tf1.15", "latest"]),
    (r"test_tensorflow/test_(optimizer|replica_check|send_receive).py", ["tf1.15", "latest"]),
    (r"test_tensorflow/test_(sessions|tables).py|test_keras/test_metrics", ["tf1.15", "latest"]),
]
_QUICK = [
    # The GPU doubles need a newer compiler than the package does.
    r"^(?!.*gpu|.*table_checkpoints).*\[on:2[]-]",
    r"test_launcher/test_(command|function|output).py",
    r"test_package/test_(layers|interface).py",
    r"test_examples.py::test_keras$",
]


def is_extra(item, leg):
    """Whether CI leaves the test out on this leg."""
    for pattern, chosen in _IN_CI:
        if re.search(pattern, item.nodeid):
            # A test whose own markers rule out the row's legs stays where they put it.
            return not chosen or (leg not in chosen and not legs.of_test(item).isdisjoint(chosen))
    return False


def is_quick(item):
    """Whether plain scripts/test runs it."""
    return any(re.search(pattern, item.nodeid) for pattern in _QUICK)
