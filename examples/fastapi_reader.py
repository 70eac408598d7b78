"""Watch a report of fastapi_app.py being written, whichever of its processes is killed meanwhile.

    python fastapi_reader.py http://localhost:8000/reports/ID/events

A browser's ``EventSource`` reconnects with ``Last-Event-ID`` by itself. There you need only the two
lines that keep ``text``, and to close it at the event ``end``.
"""

import json
import sys
import time
from collections.abc import Iterator

import httpx


def follow(url: str, http: httpx.Client) -> Iterator[list[str]]:
    """The text of each step so far, after each chunk."""
    text: dict[str, str] = {}
    last_id = "0"
    while True:
        try:
            with http.stream("GET", url, headers={"Last-Event-ID": last_id}) as response:
                for event in events_in(response.raise_for_status().iter_lines()):
                    last_id, data = event.get("id", last_id), json.loads(event["data"])
                    if event.get("event") == "end":
                        if data["status"] != "succeeded":
                            sys.exit(f"The report ended as {data['status']}.")
                        return
                    # A step that was cut off begins again, so drop what it had said.
                    so_far = "" if data["restart"] else text.get(data["step"], "")
                    text[data["step"]] = so_far + data["text"]
                    yield list(text.values())
        except httpx.TransportError as error:
            print(f"Reconnecting: {error}", file=sys.stderr)
        time.sleep(0.5)


def events_in(lines: Iterator[str]) -> Iterator[dict[str, str]]:
    event: dict[str, str] = {}
    for line in lines:
        if line:
            field, _, value = line.partition(": ")
            event[field] = value
        elif "data" in event:
            yield event
            event = {}


if __name__ == "__main__":
    with httpx.Client(timeout=60) as client:
        for sections in follow(sys.argv[1], client):
            line = " | ".join(sections)
            print("".join(char if char.isprintable() else " " for char in line), flush=True)
