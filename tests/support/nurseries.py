import trio


async def side_by_side(count, call):
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(call)
