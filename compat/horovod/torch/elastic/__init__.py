import horovod.torch.elastic.sampler
import horovod.torch.elastic.state
from hvd_tf.torch.elastic import ElasticSampler, TorchState, run
