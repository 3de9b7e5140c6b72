"""A Hugging Face hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> {file: bytes}, or the status to answer with
        self.requests = []
        self.cut_short = False
        self.halfway = threading.Event()  # set when half of a .gguf file has been sent
        self.go_on = threading.Event()
        self.go_on.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_on.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        found = re.match(r"(?:/api/models)?/([^/]+/[^/]+)/(tree|resolve)/\w+/?([^?]*)", self.path)
        repo, kind, name = found.groups() if found else (None, None, None)
        files = hub.repos.get(repo, 403)
        if isinstance(files, int):
            return self.send_error(files)
        if kind == "tree":
            listing = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files
            ]
            body = json.dumps(listing).encode()
        elif (body := files.get(name)) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        if not (hub.cut_short and self.command == "GET"):
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if name.endswith(".gguf"):
                hub.halfway.set()
                hub.go_on.wait()
            if not hub.cut_short:
                self.wfile.write(body[len(body) // 2 :])
        return None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
