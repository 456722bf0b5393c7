"""grpc_echo.py HOST METHOD MESSAGE...: calls `test.Echo`, and prints the result as JSON."""

import json
import queue
import sys

import grpc


def unary(channel, path, messages, replies):
    reply, call = channel.unary_unary(path).with_call(messages[0], timeout=10)
    replies.append(reply)
    return call


def ping_pong(channel, path, messages, replies):
    """Each message waits for the reply to the last, so buffering in either direction stalls it."""
    outbox = queue.SimpleQueue()
    call = channel.stream_stream(path)(iter(outbox.get, None), timeout=10)
    for message in messages:
        outbox.put(message)
        replies.append(next(call))
    outbox.put(None)
    replies.extend(call)
    return call


def main(host, method, *messages):
    converse = ping_pong if method.startswith("Chat") else unary
    replies = []
    with grpc.secure_channel(f"{host}:443", grpc.ssl_channel_credentials()) as channel:
        try:
            call = converse(channel, f"/test.Echo/{method}", [*map(str.encode, messages)], replies)
        except grpc.RpcError as error:
            call = error
        result = {
            "status": call.code().name,
            "details": call.details(),
            "replies": [reply.decode() for reply in replies],
            "trailers": dict(call.trailing_metadata()),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
