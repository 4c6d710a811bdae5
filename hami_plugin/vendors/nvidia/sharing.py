"""How a card's mode decides which assignments are valid, and whether they need the limiter. Pure functions."""

from collections.abc import Iterable, Sequence

from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Device
from hami_plugin.model.policy import Mode
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.vendors.nvidia.config import Settings


def needs_limiter(cards: Iterable[Device], settings: Settings, capabilities: SchedulerCapabilities) -> bool:
    """Tells whether a container may get part of one of these cards, and must then be held to it by the limiter."""

    def is_divided(card: Device) -> bool:
        lone_share_is_whole = not capabilities.has_device_config or card.policy.resource_name
        return card.policy.mode is not Mode.MIG and card.shares > (1 if lone_share_is_whole else 0)

    return settings.resource not in settings.time_slicing.replicas and any(map(is_divided, cards))


def are_instances(cards: Sequence[Device], settings: Settings) -> bool:
    """Tells whether a container's shares of these cards are MIG instances. Raises Refusal if only some are."""
    kinds = set(map(settings.makes_instances, cards))
    if len(kinds) > 1:
        raise Refusal(
            "it is assigned a MIG instance together with a card without MIG, and CUDA would use only one kind; "
            "set the pod's annotation nvidia.com/vgpu-mode to the kind that it needs"
        )
    return True in kinds


def check_plain(shares: Sequence[Share], cards: Sequence[Device]) -> None:
    """Raises Refusal unless these shares can be given on cards whose instances are not made on demand."""
    if any("placement" in share.details for share in shares):
        raise Refusal("it is assigned a MIG instance, but neither the node's operatingmode nor the card's mode is mig")
    if any(share.memory_mib <= 0 < card.offered_memory_mib for share, card in zip(shares, cards, strict=True)):
        raise Refusal("it is assigned 0 MiB, which the limiter would take for no limit at all")
