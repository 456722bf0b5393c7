"""websocket_echo.py URL MESSAGE: sends the message, and prints the reply."""

import asyncio
import sys

from websockets.asyncio.client import connect


async def main(url, message):
    async with asyncio.timeout(10), connect(url) as connection:
        await connection.send(message)
        print(await connection.recv())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
