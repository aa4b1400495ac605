"""Installs one wheel with pip, from an index on loopback, and says how often it was downloaded."""

import io
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

WHEEL = "greeting-1.0-py3-none-any.whl"
FILES = {
    "greeting.py": "print('hello')\n",
    "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
    "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "greeting-1.0.dist-info/RECORD": "",
}
wheel = io.BytesIO()
with zipfile.ZipFile(wheel, "w") as archive:
    for name, text in FILES.items():
        archive.writestr(name, text)
downloads = []


class Index(BaseHTTPRequestHandler):
    def do_GET(self):
        is_wheel = self.path.endswith(".whl")
        body = wheel.getvalue() if is_wheel else f'<a href="/{WHEEL}">{WHEEL}</a>'.encode()
        downloads.append(is_wheel)
        self.send_response(200)
        self.send_header("Content-Type", "application/zip" if is_wheel else "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "max-age=86400")
        self.end_headers()
        self.wfile.write(body)


server = HTTPServer(("127.0.0.1", 8321), Index)
threading.Thread(target=server.serve_forever, daemon=True).start()
options = "--disable-pip-version-check --no-compile --trusted-host 127.0.0.1 --index-url http://127.0.0.1:8321/"
subprocess.run([sys.executable, "-m", "pip", "install", *options.split(), "--target", "lib", "greeting"], check=True)
print("downloads:", sum(downloads))
