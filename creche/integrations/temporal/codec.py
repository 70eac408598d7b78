"""A user's payload codec, applied to all that creche gives Temporal."""

from collections.abc import Sequence

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
)

from creche import CrecheError, InvalidInput


class CodecError(CrecheError):
    """The codec raised. It may work again, as when a key service is back, so calls are repeated."""


class _WithoutContext(PayloadCodec):
    """Hides ``with_context`` from the SDK.

    A lease is addressed by its id, so its payloads would be encoded in one context and decoded in
    another.
    """

    def __init__(self, codec: PayloadCodec) -> None:
        self._codec = codec

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        try:
            return await self._codec.encode(payloads)
        except Exception as error:
            raise CodecError(f"the codec cannot encode: {type(error).__name__}") from error

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        try:
            return await self._codec.decode(payloads)
        except Exception as error:
            raise CodecError(f"the codec cannot decode: {type(error).__name__}") from error


def converter_for(codec: object) -> DataConverter:
    if codec is None:
        return DataConverter.default
    if not isinstance(codec, PayloadCodec):
        given = f"the class {codec.__name__}" if isinstance(codec, type) else type(codec).__name__
        raise InvalidInput(
            f"codec must be an instance of temporalio.converter.PayloadCodec, not {given}"
        )
    # By default the message and the traceback of a failure do not go through the codec.
    return DataConverter(
        payload_codec=_WithoutContext(codec),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )
