"""The annotations through which HAMi schedules toys."""

from hami_plugin.schedulers import hami, registers
from hami_plugin.schedulers.api import SchedulerKeys


def hami_keys(flags):
    return SchedulerKeys(
        capabilities=hami.CAPABILITIES,
        domain=hami.DOMAIN,
        register="hami.io/node-register-{word}",
        encode=lambda resource: registers.encode_json(hami.registered(d, resource.word) for d in resource.devices),
        decode=registers.decode_json,
        allocated="hami.io/{word}-devices-allocated",
        to_allocate="hami.io/{word}-devices-to-allocate",
        handshake="hami.io/node-handshake-{word}",
        lock=hami.LOCK,
    )
