"""A slow network link, as a proxy on loopback."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


def _forward(source, destination, bytes_per_second):
    with suppress(OSError):
        while chunk := source.recv(1 << 16):
            time.sleep(len(chunk) / bytes_per_second)
            destination.sendall(chunk)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)


@contextmanager
def slow_link(address, bytes_per_second):
    """Gives another address for a scheduler on this machine."""
    port = int(address.rpartition(":")[2])

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as far:
                threading.Thread(target=_forward, args=(far, self.request, bytes_per_second), daemon=True).start()
                _forward(self.request, far, bytes_per_second)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
