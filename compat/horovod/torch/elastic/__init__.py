import horovod.torch.elastic.sampler
import horovod.torch.elastic.state
from hvd_tf._core.unsupported import elastic_name as __getattr__
