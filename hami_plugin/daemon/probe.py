"""`python3 -m hami_plugin.daemon.probe SOCKET ROUTE` asks a daemon's --probe-socket, as an exec probe of the kubelet.

It runs every few seconds on every node, so it loads no HTTP library.
"""

import socket
import sys

_SECONDS = 10


def main(arguments: list[str]) -> int:
    """Prints the daemon's answer, which the kubelet puts in an Event, and returns 0 if its status was 200."""
    if len(arguments) != 2:
        print("usage: python3 -m hami_plugin.daemon.probe SOCKET /readyz|/healthz", file=sys.stderr)
        return 2
    path, route = arguments
    try:
        with socket.socket(socket.AF_UNIX) as daemon, daemon.makefile("rb") as answer:
            daemon.settimeout(_SECONDS)
            daemon.connect(path)
            daemon.sendall(f"GET {route} HTTP/1.0\r\n\r\n".encode())
            head, _, body = answer.read().partition(b"\r\n\r\n")
    except OSError as error:
        print(f"the daemon does not answer on {path}: {error.strerror or error}", file=sys.stderr)
        return 1
    sys.stdout.buffer.write(body)
    return 0 if head.split()[1:2] == [b"200"] else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
