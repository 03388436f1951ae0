from hvd_tf._core.unsupported import refuse_import

refuse_import("the Spark Estimators; use horovod.spark.run")
