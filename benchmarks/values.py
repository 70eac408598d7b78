"""What it costs to store a step's value: writing it, reading it back and comparing.

    python benchmarks/values.py

pickle, which only writes and checks nothing, is there as a yardstick for the machine.
"""

import functools
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

from anthropic.types import Message
from conversations import LARGE, SMALL, Reply, as_dataclass, as_json


def replies(count: int) -> Iterator[tuple[str, Any, Any]]:
    """The name, annotation and value of each form of a reply that has this many blocks."""
    body = as_json(count)
    yield "dataclass blocks", Reply, as_dataclass(body)
    yield "dataclass blocks, no annotation", Any, as_dataclass(body)
    yield "plain dicts", dict[str, Any], body
    yield "anthropic's Message", Message, Message.model_validate(body)


def microseconds(work: Callable[[], object]) -> float:
    """The processor time of one call, in the best of several batches."""
    work()
    batches = []
    for _ in range(7):
        calls, start = 0, time.process_time()
        while (spent := time.process_time() - start) < 0.04:
            work()
            calls += 1
        batches.append(spent / calls)
    return min(batches) * 1e6


def main() -> None:
    from creche.model.values.codec import codec_for

    print("| Value | Stored, KB | Store, µs | Replay, µs | pickle, µs |\n|---|---|---|---|---|")
    for count in (SMALL, LARGE):
        for name, annotation, value in replies(count):
            codec = codec_for(annotation)
            text = codec.encode(value, name)
            works = (
                functools.partial(codec.round_trip, value, name),
                functools.partial(codec.decode, text, name),
                functools.partial(pickle.dumps, value),
            )
            times = " | ".join(f"{microseconds(work):,.0f}" for work in works)
            print(f"| {name} | {len(text) / 1000:.0f} | {times} |")


if __name__ == "__main__":
    main()
