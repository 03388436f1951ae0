from hvd_tf._torch.compression import *
