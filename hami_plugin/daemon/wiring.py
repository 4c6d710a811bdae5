"""Wires the node core, its front end and the HTTP endpoints together."""

import asyncio
import functools
import json
import logging

from hami_plugin import __version__
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.daemon import gauges, http, usage_gauges
from hami_plugin.frontends.device_plugin.front_end import DevicePlugin
from hami_plugin.frontends.dra.front_end import DraDriver
from hami_plugin.frontends.dra.records import PreparedClaims
from hami_plugin.frontends.dra.releaser import ClaimReleaser
from hami_plugin.host.state import StateDirectory
from hami_plugin.host.system import CDI_FOLDER, Host
from hami_plugin.kube.api import Api
from hami_plugin.kube.client import NodeClient
from hami_plugin.node import usage as meter
from hami_plugin.node.core import NodeCore
from hami_plugin.node.listings import Listings
from hami_plugin.node.repair.repairer import Repairer
from hami_plugin.schedulers import handshake, registry
from hami_plugin.tasks import Tasks
from hami_plugin.telemetry import metrics
from hami_plugin.vendors.registry import chosen_scheduler

log = logging.getLogger(__name__)


class Daemon:
    """Everything that runs on one node."""

    def __init__(self, flags: Flags, host: Host) -> None:
        host.observe = metrics.observe_command
        state = StateDirectory(flags[options.STATE_DIR], host.identity())
        self._listen = flags[options.LISTEN]
        self._probe_socket = flags[options.PROBE_SOCKET]
        self._scheduler = chosen_scheduler(flags)
        self._tasks = Tasks()
        self._cluster = NodeClient(Api(flags[options.KUBECONFIG]), flags[options.NODE_NAME])
        self._core = NodeCore(
            flags=flags,
            host=host,
            state=state,
            cluster=self._cluster,
            capabilities=self._scheduler.capabilities,
            cordon_keys=registry.CORDON_KEYS,
            handshake=handshake,
        )
        records = PreparedClaims(state, host.path(CDI_FOLDER))
        self._front_end: DevicePlugin | DraDriver
        self._releaser: ClaimReleaser | None = None
        if self._scheduler.uses_dra:
            self._front_end = DraDriver(flags, records, self._core, self._tasks)
        else:
            self._releaser = ClaimReleaser(flags, records, self._core, self._tasks)
            self._front_end = DevicePlugin(flags, state, self._core, self._scheduler, self._tasks)
        self._listings = Listings(self._core, flags[options.POLL_INTERVAL])
        self._meter = meter.Meter(self._core, self._listings, flags[options.POLL_INTERVAL])
        self._legacy_metrics = flags[options.LEGACY_METRICS]

    async def run(self, stop: asyncio.Event) -> None:
        log.info("hami-plugin %s on %s, scheduler %s", __version__, self._cluster.node_name, self._scheduler.name)
        self._core.start(self._tasks)
        self._front_end.start()
        if self._releaser:
            self._releaser.start()
        self._cluster.start()
        self._tasks.start("sending events", self._cluster.events.run)
        for vendor in self._listings.vendors:
            self._tasks.start(f"listing the processes of {vendor}", functools.partial(self._listings.run, vendor))
        for vendor in self._core.runners:
            self._tasks.start(f"repairing {vendor}", Repairer(self._core, vendor).run)
        self._start_http()
        await stop.wait()
        await self._front_end.stop()
        if self._releaser:
            await self._releaser.stop()
        await self._tasks.stop()
        await self._core.stop()
        log.info("stopped")

    def _start_http(self) -> None:
        checks = {"/healthz": self._core.unhealthy, "/readyz": self._unready}
        routes = http.Routes(checks, {"/metrics": self._scrape, "/usage": self._usage})
        if self._listen != "off":
            self._tasks.start("sampling use", self._meter.run)
            self._tasks.start("the HTTP endpoints", functools.partial(http.serve_port, self._listen, routes))
        if self._probe_socket:
            self._tasks.start("the probe socket", functools.partial(http.serve_socket, self._probe_socket, routes))

    def _unready(self) -> list[str]:
        return list(dict.fromkeys([*self._core.unready(), *self._front_end.unready()]))

    async def _scrape(self) -> bytes:
        core = self._core
        devices = core.state.devices
        allocations = core.ledger.allocations()
        readings = self._meter.readings(allocations)
        scrape = metrics.Gauges()
        gauges.add_daemon(scrape, not self._unready(), self._front_end.registered(), core.reporter.current)
        gauges.add_devices(scrape, devices, allocations)
        usage_gauges.add_containers(scrape, readings)
        usage_gauges.add_outside_use(scrape, self._listings.outside_use.current(), devices, self._listings.listed())
        monitors = {name: runner.vendor.monitor for name, runner in core.runners.items() if runner.vendor.monitor}
        upstream = usage_gauges.UpstreamGauges(scrape, monitors, self._legacy_metrics)
        upstream.add_containers(readings)
        upstream.add_devices(devices, self._cluster.node_name)
        return metrics.exposition(scrape)

    async def _usage(self) -> bytes:
        """Returns the body of /usage. It reads the vendors' files anew for whoever asks, but calls no CLI."""
        await self._meter.sample()
        readings = self._meter.readings(self._core.ledger.allocations())
        usage = meter.node_usage(self._cluster.node_name, self._core.state.devices, readings, self._listings)
        return json.dumps(usage.model_dump()).encode()
