"""Every vendor that the daemon knows."""

from hami_plugin.vendors.api import Vendor
from hami_plugin.vendors.ascend.vendor import Ascend
from hami_plugin.vendors.neuron.vendor import Neuron
from hami_plugin.vendors.nvidia.vendor import Nvidia

VENDORS: dict[str, type[Vendor]] = {vendor.name: vendor for vendor in (Ascend, Neuron, Nvidia)}
