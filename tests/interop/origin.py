"""Loopback servers for the HTTP tests. Each is a context manager that remembers what reached it."""

import asyncio
import os
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.client import parse_headers
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import grpc
import websockets
from harness import program

HOST = "origin.test"
URL = f"https://{HOST}"
DENIED_HOST = "denied.test"
GREETING = '{"greeting": "hello from the origin"}'
BLOCK = 1 << 16


def rule(name, settings="", action="allow", host=HOST):
    return f'[[rule]]\nname = "{name}"\nhost = "{host}"\naction = "{action}"\n{settings}\n'


READS = rule("reads", 'effect = "read"')
EVERYTHING = rule("everything", "irreversible = true")
TUNNEL = rule("tunnel", "tunnel = true", host=f"{HOST}:443")


def configure(veda, pki, port, rules):
    """Gives veda these rules, trust in the tests' authority, and both test names at `port`."""
    resolve = ", ".join(f'"{host}" = "127.0.0.1:{port}"' for host in (HOST, DENIED_HOST))
    veda.configure(f'{rules}\n[upstream]\nca = ["{pki.ca}"]\nresolve = {{ {resolve} }}\n')


class Running:
    """Serves from a thread for the length of a `with` block."""

    def __enter__(self):
        threading.Thread(target=self.serve, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()


class TcpOrigin(Running):
    """Hands each connection to `converse`, inside TLS if there is a context."""

    def __init__(self, converse, context=None, address="127.0.0.1"):
        self.connections = 0

        def handle(connection, *_):
            self.connections += 1
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            with suppress(OSError):  # the tests cut connections on purpose
                if context:
                    connection = context.wrap_socket(connection, server_side=True)
                with connection:
                    converse(connection)

        class Server(socketserver.ThreadingTCPServer):
            address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
            daemon_threads = True

        self.server = Server((address, 0), handle)
        self.port = self.server.server_address[1]

    def serve(self):
        self.server.serve_forever(poll_interval=0.01)

    def stop(self):
        self.server.shutdown()
        self.server.server_close()


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes = b""


class HttpOrigin(TcpOrigin):
    """Speaks HTTP/1.1 only. `routes` maps a path's start to a function of the `Exchange`."""

    def __init__(self, context=None, address="127.0.0.1"):
        super().__init__(lambda connection: Exchange(connection, None, self), context, address)
        self.requests = []
        self.routes = {}

    @property
    def targets(self):
        return [request.target for request in self.requests]

    def publish(self, path, body, headers=()):
        self.routes[path] = lambda exchange: exchange.answer(body, headers)


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def dispatch(self):
        self.seen = Request(self.command, self.path, self.headers)
        self.server.requests.append(self.seen)
        for start, route in self.server.routes.items():
            if self.path.startswith(start):
                return route(self)
        self.answer(GREETING.encode(), {"Content-Type": "application/json"})

    do_GET = do_POST = do_PUT = do_DELETE = dispatch

    def log_message(self, *_):
        pass

    def blocks(self):
        """The request's body as it arrives."""
        if "Transfer-Encoding" not in self.headers:
            length = int(self.headers.get("Content-Length", 0))
            for start in range(0, length, BLOCK):
                yield self.rfile.read(min(BLOCK, length - start))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def answer(self, body, headers=()):
        self.seen.body = b"".join(self.blocks())
        self.start({**dict(headers), "Content-Length": len(body)})
        self.wfile.write(body)

    def stream(self, chunks, headers=()):
        self.start({**dict(headers), "Transfer-Encoding": "chunked"})
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def start(self, headers):
        self.send_response(200)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


def event_stream(events):
    """A route that sends whatever is put on the queue `events`, until that is None."""
    headers = {"Content-Type": "text/event-stream"}
    return lambda exchange: exchange.stream(iter(events.get, None), headers)


class GitRepository:
    """A route that serves one repository through `git http-backend`, pushes included."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {
            "PATH": os.environ["PATH"],
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_PROJECT_ROOT": str(folder.parent),
            "GIT_HTTP_EXPORT_ALL": "1",
        }
        folder.mkdir()
        self.git("init", "--initial-branch=main")
        self.git("config", "user.name", "Test")
        self.git("config", "user.email", f"test@{HOST}")
        self.git("config", "http.receivepack", "true")
        self.git("config", "core.compression", "0")

    def git(self, *words):
        words = [program("git"), *words]
        return subprocess.check_output(words, cwd=self.folder, env=self.env, text=True)

    def commit(self, name, content):
        (self.folder / name).write_bytes(content)
        self.git("add", name)
        self.git("commit", "--message", f"Add {name}")

    def __call__(self, exchange):
        url = urlsplit(exchange.path)
        env = {
            **self.env,
            "REQUEST_METHOD": exchange.command,
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": exchange.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": exchange.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": exchange.headers.get("Git-Protocol", ""),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([program("git"), "http-backend"], env=env, **pipes) as backend:
            backend.stdin.writelines(exchange.blocks())
            backend.stdin.close()
            headers = parse_headers(backend.stdout)
            exchange.stream(iter(lambda: backend.stdout.read1(BLOCK), b""), headers)


class GrpcOrigin(Running):
    """The service `test.Echo`, whose messages are raw bytes."""

    def __init__(self, pki):
        self.messages = []
        methods = {
            "Say": grpc.unary_unary_rpc_method_handler(self.say),
            "Fail": grpc.unary_unary_rpc_method_handler(self.fail),
            "Chat": grpc.stream_stream_rpc_method_handler(self.chat),
            "ChatThenFail": grpc.stream_stream_rpc_method_handler(self.chat_then_fail),
        }
        service = grpc.method_handlers_generic_handler("test.Echo", methods)
        self.server = grpc.server(ThreadPoolExecutor(), [service])
        certificate, key = (file.read_bytes() for file in pki.certificate(HOST))
        credentials = grpc.ssl_server_credentials([(key, certificate)])
        self.port = self.server.add_secure_port("127.0.0.1:0", credentials)

    def say(self, message, context):
        self.messages.append(message)
        context.set_trailing_metadata([("echo-length", str(len(message)))])
        return message.upper()

    def fail(self, message, context):
        self.say(message, context)
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")

    def chat(self, messages, context):
        return (self.say(message, context) for message in messages)

    def chat_then_fail(self, messages, context):
        yield from self.chat(messages, context)
        self.fail(b"", context)

    def serve(self):
        self.server.start()

    def stop(self):
        self.server.stop(None).wait()


class WebSocketOrigin(Running):
    """Echoes each message."""

    def __init__(self, pki):
        self.paths, self.context = [], pki.server_context(HOST)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.stopped = threading.Event()

    def note(self, _, request):
        self.paths.append(request.path)

    async def echo(self, connection):
        with suppress(websockets.ConnectionClosed):
            async for message in connection:
                await connection.send(message)

    async def listen(self):
        options = {"sock": self.listener, "ssl": self.context, "process_request": self.note}
        async with websockets.serve(self.echo, **options):
            await asyncio.to_thread(self.stopped.wait)

    def serve(self):
        asyncio.run(self.listen())

    def stop(self):
        self.stopped.set()
