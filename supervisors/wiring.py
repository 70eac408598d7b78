"""Make the parts of a host, and give each the others that it uses. Nothing here starts a task."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import trio

from creche.actors.asyncio_bridge.host_bridges import HostBridges
from creche.actors.branches.pacer import Pacer
from creche.actors.cancel_handles import CancelHandles
from creche.actors.delivery import Channels
from creche.actors.dispatcher import Dispatcher
from creche.actors.environment import Environment
from creche.actors.outbox import Outbox
from creche.actors.registry import Registry
from creche.actors.remote import RemoteFollower
from creche.actors.reported import ReportedMonitor
from creche.actors.session_cleanup import SessionCleanup
from creche.actors.sweeper import Sweeper
from creche.actors.timers.wall_clock import Clock
from creche.storage.lanes import Lanes
from creche.supervisors.body.attempt import BodyRunner
from creche.supervisors.cancel import Canceller
from creche.supervisors.handles import Handles
from creche.supervisors.host_options import Configuration
from creche.supervisors.remote_requests import RequestServer
from creche.supervisors.reported.ledger_lifecycle import LedgerLifecycle
from creche.supervisors.reported.lifecycle import Lifecycle
from creche.supervisors.signals import SignalSender
from creche.supervisors.spawn import Spawner
from creche.supervisors.task_view import ViewParts


@attrs.frozen(kw_only=True)
class Actors:
    """The parts that work in the background, besides the registry."""

    dispatcher: Dispatcher
    body_runner: BodyRunner
    outbox: Outbox
    session_cleanup: SessionCleanup
    reported_monitor: ReportedMonitor
    cancel_handles: CancelHandles
    remote_follower: RemoteFollower
    sweeper: Sweeper


def wire(
    config: Configuration,
    environment: Environment,
    registry: Registry,
    *,
    task_actors: trio.Nursery,
    plugin_calls: trio.Nursery,
    bridges: HostBridges,
    lanes: Lanes,
    clock: Clock,
    lifecycle: Lifecycle,
    ledger_lifecycle: LedgerLifecycle,
    new_id: Callable[[], str],
    require_accepting: Callable[[], None],
    stop_at_once: Callable[[], None],
    fail: Callable[[BaseException], None],
) -> tuple[Actors, ViewParts]:
    """``lifecycle`` is the one that the host uses: ``ledger_lifecycle``, or a plugin."""
    settings = config.settings
    session_cleanup = SessionCleanup(registry, config.sessions, plugin_calls, settings=settings)
    reported_monitor = ReportedMonitor(
        registry, config.authorities, plugin_calls, clock=clock, settings=settings
    )
    cancel_handles = CancelHandles(registry, plugin_calls, settings=settings)
    remote_follower = RemoteFollower(
        registry, config.remotes, plugin_calls, policies=config.definitions, settings=settings
    )
    sweeper = Sweeper(
        registry,
        reported_monitor=None if config.visitor else reported_monitor,
        remote_follower=remote_follower,
        session_cleanup=session_cleanup,
        environment=environment,
        clock=clock,
        settings=settings,
    )

    canceller = Canceller(registry, sweeper, lifecycle, lanes.host)
    handles = Handles(registry, canceller, bridges, config.definitions)
    spawner = Spawner(
        registry,
        handles,
        session_cleanup,
        config=config,
        clock=clock,
        new_id=new_id,
        require_accepting=require_accepting,
    )
    ledger_lifecycle.connect(registry, spawner, canceller, bridges)
    remote_follower.connect(RequestServer(spawner, clock).serve)
    body_runner = BodyRunner(
        registry=registry,
        spawner=spawner,
        bridges=bridges,
        pacer=Pacer(task_actors),
        config=config,
        clock=clock,
        environment=environment,
        new_id=new_id,
        stop_at_once=stop_at_once,
    )

    dispatcher = Dispatcher(
        registry,
        lanes,
        task_actors,
        policies=config.definitions,
        body=body_runner.perform,
        on_interrupt=fail,
        clock=clock,
        settings=settings,
        chance=environment.random,
    )
    channels = Channels(config.channels, session_cleanup.is_missing, config.tracer, settings)
    outbox = Outbox(registry, channels, dispatcher.actor_of, clock=clock)

    actors = Actors(
        dispatcher=dispatcher,
        body_runner=body_runner,
        outbox=outbox,
        session_cleanup=session_cleanup,
        reported_monitor=reported_monitor,
        cancel_handles=cancel_handles,
        remote_follower=remote_follower,
        sweeper=sweeper,
    )
    views = ViewParts(
        registry=registry,
        spawner=spawner,
        canceller=canceller,
        handles=handles,
        signals=SignalSender(registry, dispatcher, clock, environment),
        remote_follower=remote_follower,
        sweeper=sweeper,
        bridges=bridges,
        clock=clock,
        environment=environment,
        settings=settings,
    )
    return actors, views
