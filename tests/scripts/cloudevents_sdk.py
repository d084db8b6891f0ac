"""Sends with the CloudEvents SDK in each mode, and checks what it reads from the pushes."""

import threading
import urllib.request
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

from cloudevents.core.bindings import http
from cloudevents.core.v1.event import CloudEvent

pushed = {}


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        event = http.from_http_event(http.HTTPMessage(dict(self.headers), body))
        pushed[event.get_id()] = event
        self.send_response(204)
        self.end_headers()


server = HTTPServer(("127.0.0.1", 0), Endpoint)
print(server.server_port, flush=True)
url = input()

for mode in (http.to_binary_event, http.to_structured_event):
    attributes = {
        "id": mode.__name__,
        "source": "https://shop.example/a%20b",
        "type": "order.created",
        "subject": '"Zoë" 100% ',
        "time": datetime(2030, 1, 2, 3, 4, 5, 678901, UTC),
        "datacontenttype": "application/json",
        "dataschema": "urn:order",
        "partitionkey": "42",
    }
    sent = CloudEvent(attributes, {"order_id": 42})
    message = mode(sent)
    request = urllib.request.Request(f"{url}/cloudevents", message.body, message.headers)
    waiting = threading.Thread(target=server.handle_request)
    waiting.start()
    urllib.request.urlopen(request).close()
    waiting.join()
    read = pushed[sent.get_id()]
    assert read.get_attributes() == sent.get_attributes(), read.get_attributes()
    assert read.get_data() == sent.get_data()
    print(read.get_id(), flush=True)
