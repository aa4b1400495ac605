"""Serves `git http-backend` over TLS on loopback, behind a password, and prints its port."""

import base64
import os
import ssl
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

root, certificate, key, login = sys.argv[1:]


class Backend(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Authorization"] != "Basic " + base64.b64encode(login.encode()).decode():
            self.wfile.write(b"HTTP/1.0 401 Unauthorized\r\nContent-Length: 0\r\n")
            self.wfile.write(b'WWW-Authenticate: Basic realm="git"\r\n\r\n')
            return
        path, _, query = self.path.partition("?")
        request = {
            "GIT_PROJECT_ROOT": root,
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "tester",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        reply = subprocess.run(["git", "http-backend"], input=body, env=os.environ | request, capture_output=True)
        length = len(reply.stdout.partition(b"\r\n\r\n")[2])
        status = b"404 Not Found" if reply.stdout.startswith(b"Status:") else b"200 OK"
        self.wfile.write(b"HTTP/1.0 " + status + b"\r\nContent-Length: %d\r\n" % length + reply.stdout)

    do_POST = do_GET


server = ThreadingHTTPServer(("127.0.0.1", 0), Backend)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(certificate, key)
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
