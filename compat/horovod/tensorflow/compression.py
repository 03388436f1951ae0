from hvd_tf._tensorflow.compression import Compression, Compressor, FP16Compressor, NoneCompressor
