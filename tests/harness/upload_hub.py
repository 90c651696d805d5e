"""A stand-in for the Hub's side of an upload: repositories, branches, Git LFS and commits."""

import base64
import json
import re
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

from harness.hub import TOKEN, Hub, serve, sha1

USER = "me"


class UploadHub(Hub):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append(path)
        if self.server.down:
            return self.reply(503)
        if path.startswith("/lfs/"):
            self.server.objects[path.removeprefix("/lfs/")] = body
            return self.reply(200)
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        address = f"http://127.0.0.1:{self.server.server_port}"
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return self.answer(name=USER)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            if name in self.server.repos or asked["organization"] != USER:
                return self.reply(409 if name in self.server.repos else 403)
            self.server.repos[name] = {"private": asked.get("visibility") == "private", "main": {}}
            return self.answer(url=f"{address}/{name}")
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{address}/lfs/{each['oid']}"}}
            return self.answer(objects=objects)

        name, verb, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?(\w*)/?(.*)", path).groups()
        repo, branch = self.server.repos.get(name), branch or "main"
        if repo is None:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if verb == "branch":
            repo[branch] = dict(repo["main"])
        elif verb == "settings":
            repo["private"] = json.loads(body)["visibility"] == "private"
        elif branch not in repo:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif verb == "preupload":
            files = json.loads(body)["files"]
            for file in files:
                large = file["path"].endswith(".safetensors")
                file |= {"uploadMode": "lfs" if large else "regular", "shouldIgnore": False}
            return self.answer(files=files)
        elif verb == "commit":
            self.commit(repo[branch], body)
            return self.answer(commitUrl=f"{address}/{name}/commit/{sha1(body)}", commitOid=sha1(body))
        return self.answer(
            id=name, private=repo["private"], siblings=[{"rfilename": n} for n in repo[branch]]
        )

    do_POST = do_PUT = do_GET

    def commit(self, files, body):
        for key, value in (json.loads(line).values() for line in body.splitlines()):
            if key == "header":
                self.server.commits.append(value["summary"])
            elif key == "deletedFile":
                del files[value["path"]]
            elif key == "lfsFile":
                files[value["path"]] = self.server.objects[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])

    def answer(self, **fields):
        self.reply(200, json.dumps(fields))


@contextmanager
def serve_uploads():
    """The server has `commits`, by message, and `repos`: {name: {"private": ..., branch: {path: bytes}}}."""
    with serve(UploadHub) as server:
        server.repos, server.objects, server.commits = {}, {}, []
        yield server
