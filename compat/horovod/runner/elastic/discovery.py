from hvd_tf._elastic.discovery import FixedHosts, HostDiscovery
from hvd_tf._launcher.elastic.script import HostDiscoveryScript
