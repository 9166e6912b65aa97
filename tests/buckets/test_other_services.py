"""Google's and Azure's clients, against a small server that knows only what a read needs."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
import xxhash

from tests.helpers import command, process


class Objects(BaseHTTPRequestHandler):
    folder: Path

    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        path = self.folder / unquote(self.path).removeprefix("/data/")
        if not path.exists():
            return self.send_error(404)
        data = path.read_bytes()
        headers = {"ETag": f'"{xxhash.xxh3_64_hexdigest(data)}"', "Last-Modified": self.date_time_string(0)}
        if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return self.send_error(412)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes {wanted[1]}-{wanted[2]}/{len(data)}"
            data = data[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_response(206 if wanted else 200)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data * with_body)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_corpus_is_read(scheme, corpus):
    Objects.folder = corpus.parent
    with ThreadingHTTPServer(("127.0.0.1", 0), Objects) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        account = {
            "gcs_base_url": endpoint,
            "disable_oauth": True,
            "client_email": "",
            "private_key": "",
            "private_key_id": "",
        }
        environment = os.environ | {
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
            "AZURE_STORAGE_ACCOUNT_NAME": "madeup",
            "AZURE_STORAGE_ACCOUNT_KEY": "bWFkZS11cA==",
            "AZURE_STORAGE_ENDPOINT": endpoint,
            "NO_PROXY": "127.0.0.1",
            "MEGATRON_EXT_CACHE": "cache",
            "MEGATRON_EXT_BUCKET_SECONDS": "5",
        }
        result = process(f"merge {scheme}://data/web --output-prefix copy", env=environment)
        server.shutdown()
    assert result.returncode == 0, result.stderr
    assert Path("copy.bin").read_bytes() == Path(f"{corpus}.bin").read_bytes() and command("verify copy")[0] == 0
