"""Runs shop.py on a free port, and prints its URL."""

bind = "127.0.0.1:0"
control_socket_disable = True
loglevel = "warning"
timeout = 90


def when_ready(server):
    print(server.LISTENERS[0], flush=True)
