"""Messages from an elastic job's workers to its driver."""

from hvd_tf._ray.elastic_worker import log as log
