"""``python -m hvd_tf report``: what a timeline says about a job."""
