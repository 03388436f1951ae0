from hvd_tf._core.unsupported import elastic_name as __getattr__
