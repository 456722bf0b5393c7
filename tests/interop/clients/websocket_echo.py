"""websocket_echo.py URL MESSAGE: sends the message, and prints the reply."""

import sys

from websockets.sync.client import connect

if __name__ == "__main__":
    url, message = sys.argv[1:]
    with connect(url) as connection:
        connection.send(message)
        print(connection.recv(timeout=10))
