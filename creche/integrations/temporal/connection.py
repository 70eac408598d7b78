"""Connect to Temporal. Its SDK needs asyncio, so the client lives across a `Bridge`."""

import logging
import re

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig

from creche import CrecheError, InvalidInput
from creche.aio import Bridge
from creche.integrations.temporal.codec import converter_for
from creche.integrations.temporal.trace_header import TraceHeader

# Turns off the SDK's log line for each retry. The callers warn once instead.
_CORE_LOG = "error,temporalio_sdk_core=warn,temporalio_client::retry=off"


async def open_client(bridge: Bridge, address: str | None, codec: object, *, lazy: bool) -> Client:
    """All else comes from Temporal's own file and environment variables."""
    converter = converter_for(codec)
    try:
        config = ClientConfig.load_client_connect_config()
    except (OSError, RuntimeError) as error:
        raise InvalidInput(f"Temporal's settings cannot be read: {error}") from error
    given = config.get("target_host") if address is None else address
    if given is None:
        raise InvalidInput("name the Temporal server as host:port, or set TEMPORAL_ADDRESS")
    if not isinstance(given, str) or not re.fullmatch(r"[^\s/@]+:\d{1,5}", given.strip()):
        raise InvalidInput(f"Temporal's address is host:port, as in localhost:7233; got {given!r}")
    config["target_host"] = given.strip()

    async def connect() -> Client:
        # By default the SDK's core writes its log to stdout, which may be a host's protocol.
        forwarding = LogForwardingConfig(logging.getLogger("temporalio"))
        log = LoggingConfig(_CORE_LOG, forwarding=forwarding)
        runtime = Runtime(telemetry=TelemetryConfig(logging=log))
        return await Client.connect(
            **config,
            data_converter=converter,
            interceptors=[TraceHeader()],
            lazy=lazy,
            runtime=runtime,
        )

    try:
        return await bridge.to_asyncio(connect)
    except (RuntimeError, ValueError) as error:
        raise CrecheError(f"cannot connect to Temporal at {given}: {error}") from error
