from hvd_tf import run
