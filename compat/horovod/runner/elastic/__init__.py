import horovod.runner.elastic.discovery
