"""ray_lightning's names, for hvd_tf."""

from hvd_tf._lightning.as_plugin import HorovodRayPlugin, HorovodRayStrategy
