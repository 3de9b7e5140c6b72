"""A provider on loopback that sends whatever bytes a test wants, and then ends as it wants."""

import json
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


def chunk(text):
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}).encode()


def stall(connection):
    while connection.recv(65536):
        pass


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def hang_up(connection):
    connection.shutdown(socket.SHUT_WR)
    stall(connection)


def forever(piece):
    def send(connection):
        while True:
            connection.sendall(piece)

    return send


@contextmanager
def provider(start, end):
    """Gives the environment that points at it."""

    class Handler(BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                if self.request.recv(65536).startswith(b"POST"):  # not a probe of what it is
                    self.request.sendall(start)
                    end(self.request)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield {"OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_address[1]}/v1"}
        finally:
            server.shutdown()
