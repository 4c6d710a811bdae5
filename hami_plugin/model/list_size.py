"""How many bytes a resource takes in the kubelet's device list."""

from hami_plugin.model.devices import Resource

MESSAGE_LIMIT = 4 << 20  # the kubelet drops the stream past it, and says nothing


def encoded_size(resource: Resource, unit_scale: int = 1) -> int:
    """Returns the message's size with every id unhealthy, which is its largest, without building the ids."""
    size = 0
    for device, count in zip(resource.devices, resource.counts(), strict=True):
        count //= unit_scale
        fixed = len(resource.unit_format.format(id=device.id, number="", serial=device.index * count + count))
        digits = sum(max(0, count - (10**place if place else 0)) for place in range(10))
        size += count * (fixed + 15 + (6 if resource.numa_hints else 0)) + digits
    return size
