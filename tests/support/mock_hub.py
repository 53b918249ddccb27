"""The part of the Hugging Face Hub's HTTP interface that downloads use, on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

REPO = "owner/model"


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs, self.commits = {}, {}
        self.token = None  # If set, the model is gated.
        self.broken = set()  # Files whose transfer ends halfway.
        self.honours_ranges = True
        self.requests = []
        self.downloads = []  # (commit, file) of each request for a whole file.

    def push(self, folder, branch="main"):
        files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.*")}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[commit] = files
        self.refs |= {branch: commit, commit: commit}
        return commit

    @property
    def downloaded_shards(self):
        return {file for _, file in self.downloads if file.endswith(".safetensors")}

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        with self:
            try:
                yield self
            finally:
                self.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        hub.requests.append(path)
        if stored := re.fullmatch(r"/storage/(\w+)/(.*)", path):
            return self._send_file(*stored.groups())
        route = rf"(?:/api/models)?/{REPO}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (found := re.fullmatch(route, path)):
            return self._refuse(404, "RepoNotFound")
        kind, revision, file = found.groups()
        if not (commit := hub.refs.get(revision or "main")):
            return self._refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if kind == "resolve" and file.endswith(".safetensors") and self.command == "GET":
            # As on the Hub, large files lie elsewhere.
            return self._send(302, b"", {"Location": f"{hub.url}/storage/{commit}/{file}"})
        if kind == "resolve":
            return self._send_file(commit, file)
        if kind == "tree":
            reply = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
        else:
            reply = {"id": REPO, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
        self._send(200, json.dumps(reply).encode())

    do_HEAD = do_GET

    def _send_file(self, commit, file):
        hub = self.server
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self._refuse(401, "GatedRepo")
        if (data := hub.commits[commit].get(file)) is None:
            return self._refuse(404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(data)}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        is_download = self.command == "GET" and not (span and span[2])
        if is_download:
            hub.downloads.append((commit, file))
        status = 200
        if span and hub.honours_ranges:
            first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        cut = is_download and file in hub.broken
        self._send(
            status, data, headers, sent=0 if cut and span else len(data) // 2 if cut else None
        )

    def _refuse(self, status, code):
        self._send(status, b"{}", {"X-Error-Code": code})

    def _send(self, status, body, headers=None, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[:sent])

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()
