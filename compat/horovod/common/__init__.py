from horovod.common import basics, elastic, exceptions, process_sets, util
