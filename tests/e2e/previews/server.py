"""A development server as strict as any: it wants its own Host and Origin. Usage: ADDRESS PORT [REDIS]."""

import base64
import hashlib
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ADDRESS, PORT = sys.argv[1], int(sys.argv[2])
OWN = f"localhost:{PORT}"
PAGE = """<!doctype html><title>preview</title><script>
console.log("loaded.");
const socket = new WebSocket(`ws://${location.host}/socket`);
const reload = () => fetch("/port").then(() => location.reload(), () => setTimeout(reload, 100));
socket.onopen = () => socket.send("visits");
socket.onmessage = (message) => {
    console.log(`heard ${message.data}.`);
    setTimeout(() => socket.send("visits"), 200);
};
socket.onclose = reload;
</script>"""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/host":
            self.answer(200, self.headers["Host"].encode())
        elif self.headers["Host"] != OWN or self.headers["Origin"] not in (None, f"http://{OWN}"):
            self.answer(403, b"blocked")
        elif self.path == "/socket":
            self.converse()
        elif self.path == "/moved":
            self.answer(302, b"", Location=f"http://{OWN}/port")
        elif self.path == "/port":
            self.answer(200, str(PORT).encode())
        else:
            self.answer(200, PAGE.encode())

    def do_POST(self):
        self.answer(200, self.rfile.read(int(self.headers["Content-Length"])))

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "text/html", "Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def converse(self):
        """Answers each short text with itself and, if there is a Redis, with how often it was said."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode())
        self.end_headers()
        self.close_connection = True
        while (head := self.rfile.read(6))[:1] == b"\x81":
            text = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127)))
            for host in sys.argv[3:]:
                with socket.create_connection((host, 6379)) as redis:
                    redis.sendall(b"INCR %s\r\n" % text)
                    text += b" " + redis.recv(64)[1:].strip()
            self.wfile.write(bytes([0x81, len(text)]) + text)


class Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in ADDRESS else socket.AF_INET


Server((ADDRESS, PORT), Handler).serve_forever()
