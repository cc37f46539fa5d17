"""HTTP servers for shards, on loopback."""

from http.server import SimpleHTTPRequestHandler
from pathlib import Path


class Files(SimpleHTTPRequestHandler):
    """Python's own server, which ignores ranges."""

    def log_message(self, *_):
        pass

    def log_request(self, *_):
        if self.command == "GET" and self.path.endswith(".tar"):
            self.server.fetched[self.path[1:]] += 1


class RangedFiles(Files):
    def do_GET(self):
        if "Range" not in self.headers:
            return super().do_GET()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        content = Path(self.translate_path(self.path)).read_bytes()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content)
