"""The Hugging Face Hub on loopback: enough of it for the real libraries to read and to commit."""

import base64
import hashlib
import json
import os

from aiohttp import web

from tests.support.provider import Provider

TOKEN = "hf_a_token_for_tests"
USER = "me"
_REPO = "{owner}/{name}"


def _sha(content):
    return hashlib.sha1(content).hexdigest()


def _refusal(status, code):
    kinds = {403: web.HTTPForbidden, 404: web.HTTPNotFound}
    return kinds[status](headers={"X-Error-Code": code, "X-Error-Message": code})


class Repository:
    def __init__(self):
        self.commits, self.branches = {}, {}
        self.is_writable, self.is_private = True, False
        self.commit({})

    def commit(self, files, branch="main"):
        """Add files, given as text or bytes, and return the commit's hash."""
        added = {name: c.encode() if isinstance(c, str) else c for name, c in files.items()}
        tree = self.commits.get(self.branches.get(branch), {}) | added
        sha = self.branches[branch] = _sha(repr((len(self.commits), tree)).encode())
        self.commits[sha] = tree
        return sha

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]

    def resolve(self, revision):
        if (sha := self.branches.get(revision, revision)) not in self.commits:
            raise _refusal(404, "RevisionNotFound")
        return sha


class Hub(Provider):
    """`datasets` and `models` map ids to repositories. `requests` has each method and path."""

    def __init__(self):
        super().__init__()
        self.datasets, self.models, self.requests = {}, {}, []
        self.app = web.Application(client_max_size=2**28, middlewares=[self._note])
        api = f"/api/{{kind:datasets|models}}/{_REPO}"
        self.app.add_routes(
            [
                web.post("/api/repos/create", self._create),
                web.post("/api/validate-yaml", self._accept),
                web.get(api, self._info),
                web.get(api + "/revision/{revision}", self._info),
                web.get(api + "/tree/{revision}{path:.*}", self._tree),
                web.post(api + "/paths-info/{revision}", self._paths),
                web.post(api + "/preupload/{revision}", self._preupload),
                web.post(api + "/commit/{revision}", self._commit),
                web.get(f"/{{kind:datasets}}/{_REPO}/resolve/{{revision}}/{{path:.+}}", self._file),
                web.get(f"/{_REPO}/resolve/{{revision}}/{{path:.+}}", self._file),
            ]
        )

    def environment(self, home, **more):
        """For a process that knows no other Hub, and whose proxy for every other host is this."""
        own = {
            "HF_ENDPOINT": self.root,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HTTP_PROXY": self.root,
            "HTTPS_PROXY": self.root,
            "NO_PROXY": "localhost,127.0.0.1",
        }
        dropped = ("HF_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "WANDB_")
        kept = {k: v for k, v in os.environ.items() if not k.upper().startswith(dropped)}
        return kept | own | more

    def add_dataset(self, name, branch="main", **splits):
        """Commit one file of rows for each split, and return the commit's hash."""
        listed = [{"split": split, "path": f"data/{split}.jsonl"} for split in splits]
        configs = json.dumps([{"config_name": "default", "data_files": listed}])
        files = {f"data/{k}.jsonl": "\n".join(map(json.dumps, v)) for k, v in splits.items()}
        files["README.md"] = f"---\nconfigs: {configs}\n---\n"
        return self.datasets.setdefault(name, Repository()).commit(files, branch)

    @web.middleware
    async def _note(self, request, handler):
        self.requests.append((request.method, request.path))
        return await handler(request)

    def _find(self, request):
        found = request.match_info
        name = f"{found['owner']}/{found['name']}"
        if not (repository := getattr(self, found.get("kind", "models")).get(name)):
            raise _refusal(404, "RepoNotFound")
        return repository, repository.resolve(found.get("revision", "main"))

    def _authorize(self, request, is_writable=True):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}" or not is_writable:
            raise _refusal(403, "NoWriteAccess")

    async def _accept(self, request):
        return web.json_response({})

    async def _create(self, request):
        self._authorize(request)
        body = await request.json()
        name = f"{body.get('organization') or USER}/{body['name']}"
        status = 409 if name in self.datasets else 200
        if status == 200:
            self.datasets[name] = Repository()
            self.datasets[name].is_private = body.get("private") or body["visibility"] == "private"
        return web.json_response({"url": f"{self.root}/datasets/{name}"}, status=status)

    async def _info(self, request):
        repository, sha = self._find(request)
        siblings = [{"rfilename": name} for name in repository.files(sha)]
        name = _REPO.format_map(request.match_info)
        return web.json_response({"id": name, "sha": sha, "siblings": siblings})

    def _entries(self, request):
        repository, sha = self._find(request)
        entries = {}
        for path, content in repository.files(sha).items():
            entry = {"type": "file", "path": path, "size": len(content), "oid": _sha(content)}
            entries[path] = entry
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "oid": sha}
        return entries

    async def _tree(self, request):
        entries, folder = self._entries(request), request.match_info["path"].strip("/")
        if folder and folder not in entries:
            raise _refusal(404, "EntryNotFound")
        is_deep = request.query.get("recursive", "").lower() == "true"
        prefix = folder and f"{folder}/"
        below = [path for path in entries if path.startswith(prefix)]
        return web.json_response(
            [entries[path] for path in below if is_deep or "/" not in path.removeprefix(prefix)]
        )

    async def _paths(self, request):
        entries, asked = self._entries(request), (await request.post()).getall("paths")
        return web.json_response([entries[path] for path in asked if path in entries])

    async def _file(self, request):
        repository, sha = self._find(request)
        if (content := repository.files(sha).get(request.match_info["path"])) is None:
            raise _refusal(404, "EntryNotFound")
        headers = {"X-Repo-Commit": sha, "ETag": f'"{_sha(content)}"'}
        status = 206 if "Range" in request.headers else 200
        return web.Response(body=content[request.http_range], status=status, headers=headers)

    async def _preupload(self, request):
        self._authorize(request, self._find(request)[0].is_writable)
        regular = {"uploadMode": "regular", "shouldIgnore": False}
        files = [{"path": file["path"], **regular} for file in (await request.json())["files"]]
        return web.json_response({"files": files})

    async def _commit(self, request):
        repository, head = self._find(request)
        self._authorize(request, repository.is_writable)
        header, *files = (json.loads(line)["value"] for line in (await request.read()).splitlines())
        if header.get("parentCommit", head) != head:
            raise web.HTTPPreconditionFailed
        added = {file["path"]: base64.b64decode(file["content"]) for file in files}
        sha = repository.commit(added, request.match_info["revision"])
        url = f"{self.root}/{_REPO.format_map(request.match_info)}/commit/{sha}"
        return web.json_response({"commitUrl": url, "commitOid": sha})
