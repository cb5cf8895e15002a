"""The OpenAI and Anthropic batch routes, on top of the loopback provider."""

import json
import time
from datetime import UTC, datetime

from aiohttp import web

from tests.support.provider import CUT, Provider, completion, failure, longer_wins, message


def _answer(body, respond):
    if "input" not in body:
        return completion("\u2028" + respond(body))
    part = {"type": "output_text", "text": respond({"messages": body["input"]})}
    return {"status": "completed", "output": [{"type": "message", "content": [part]}]}


class BatchProvider(Provider):
    """`fate(body)` is "succeeded", "errored", "expired" or a 400's text. Results come reversed."""

    def __init__(self):
        super().__init__()
        self.batches, self.files, self.keys = [], {}, set()
        self.fate = lambda body: "succeeded"
        self.respond_in_batch = longer_wins
        self.is_holding = False
        self.answers_to_lose = self.downloads_to_cut = 0
        self.refuses_polls = False
        self.fault_of_poll = lambda: None
        self.errors_of = lambda bodies: None
        """For an OpenAI batch: errors that fail it whole, or a response to its creation."""
        self.app.add_routes(
            [
                web.post("/v1/files", self._upload),
                web.get("/v1/files/{id}/content", self._download),
                web.get("/v1/messages/batches/{id}/results", self._download),
            ]
        )
        for path in ("/v1/batches", "/v1/messages/batches"):
            self.app.add_routes(
                [
                    web.post(path, self._create),
                    web.get(path, self._list),
                    web.get(path + "/{id}", self._get),
                ]
            )

    @property
    def sizes(self):
        return [batch["size"] for batch in self.batches]

    def holds(self, name, replies):
        """Have a finished OpenAI batch, with these texts by key, as if from an earlier day."""
        lines = [
            {"custom_id": key, "response": {"status_code": 200, "body": completion(text)}}
            for key, text in replies.items()
        ]
        self._store(name, lines)
        self.batches.append({"id": name, "size": len(lines), "metadata": None, "at": time.time()})

    async def _upload(self, request):
        form = await request.post()
        assert form["purpose"] == "batch"
        self.files[name := f"file{len(self.files)}"] = form["file"].file.read()
        return web.json_response({"id": name, "object": "file"})

    async def _download(self, request):
        if self.downloads_to_cut:
            self.downloads_to_cut -= 1
            return self._render(request, CUT)
        return web.Response(body=self.files[request.match_info["id"]])

    async def _create(self, request):
        asked, name = await request.json(), f"batch{len(self.batches)}"
        self.headers.append(dict(request.headers))
        self.keys.add(request.headers.get("authorization"))
        if "requests" in asked:
            lines = asked["requests"]
            self._store(name, [self._anthropic_line(line) for line in lines])
        else:
            lines = [json.loads(line) for line in self.files[asked["input_file_id"]].splitlines()]
            route = "/v1/responses" if "input" in lines[0]["body"] else "/v1/chat/completions"
            assert {asked["endpoint"], *(line["url"] for line in lines)} == {route}
            assert asked["completion_window"] == "24h"
            if errors := self.errors_of([line["body"] for line in lines]):
                return self._refuse(request, name, asked, errors)
            results = [self._openai_line(line) for line in lines]
            self._store(name, [line for line in results if line.pop("is_good")], errors=results)
        assert len({line["custom_id"] for line in lines}) == len(lines)
        assert all(len(line["custom_id"]) <= 64 for line in lines)
        self.batches.append(
            {"id": name, "size": len(lines), "metadata": asked.get("metadata"), "at": time.time()}
        )
        if self.answers_to_lose:
            self.answers_to_lose -= 1
            return failure(502)
        return web.json_response(self._describe(request, self.batches[-1]))

    def _refuse(self, request, name, asked, errors):
        if isinstance(errors, web.Response):
            return errors
        batch = {"id": name, "size": 0, "metadata": asked["metadata"], "at": time.time()}
        self.batches.append({**batch, "errors": {"object": "list", "data": errors}})
        return web.json_response({**self._describe(request, batch), "status": "validating"})

    def _store(self, name, lines, errors=()):
        bad = [line for line in errors if line not in lines]
        for file, content in ((name, lines), (f"{name}-errors", bad)):
            text = "".join(
                json.dumps(line, ensure_ascii=False) + "\n" for line in reversed(content)
            )
            self.files[file] = text.encode()

    def _openai_line(self, line):
        fate, result = (
            self.fate(line["body"]),
            {"custom_id": line["custom_id"], "response": None, "error": None},
        )
        if fate == "expired":
            result["error"] = {"code": "batch_expired", "message": "too late"}
        elif fate == "succeeded":
            result["response"] = {
                "status_code": 200,
                "body": _answer(line["body"], self.respond_in_batch),
            }
        else:
            status = 500 if fate == "errored" else 400
            result["response"] = {"status_code": status, "body": {"error": {"message": fate}}}
        return {**result, "is_good": fate == "succeeded"}

    def _anthropic_line(self, line):
        result = {"type": (fate := self.fate(line["params"]))}
        if fate == "succeeded":
            result["message"] = message("\u2028" + longer_wins(line["params"]))
        elif fate != "expired":
            kind = "invalid_request_error" if fate == "rejected" else "api_error"
            result = {
                "type": "errored",
                "error": {"type": "error", "error": {"type": kind, "message": fate}},
            }
        return {"custom_id": line["custom_id"], "result": result}

    async def _list(self, request):
        described = [self._describe(request, batch) for batch in reversed(self.batches)]
        return web.json_response({"data": described, "has_more": False})

    async def _get(self, request):
        if self.refuses_polls:
            return failure(401)
        if (fault := self.fault_of_poll()) is not None:
            return fault
        [batch] = [batch for batch in self.batches if batch["id"] == request.match_info["id"]]
        batch["was_polled"] = True
        return web.json_response(self._describe(request, batch))

    def _describe(self, request, batch):
        name = batch["id"]
        if "messages" not in request.path:
            files = {"output_file_id": name, "error_file_id": f"{name}-errors"}
            state = (
                {"status": "in_progress"} if self.is_holding else {"status": "completed", **files}
            )
            if "errors" in batch:
                state = {"status": "failed", "errors": batch["errors"]}
            return {
                "id": name,
                "created_at": int(batch["at"]),
                "metadata": batch["metadata"],
                **state,
            }
        counts = dict.fromkeys(("succeeded", "errored", "canceled", "expired"), 0)
        return {
            "id": name,
            "created_at": datetime.fromtimestamp(batch["at"], UTC).isoformat(),
            "processing_status": "in_progress" if self.is_holding else "ended",
            "request_counts": {**counts, "processing": batch["size"]},
            "results_url": f"{self.root}/v1/messages/batches/{name}/results",
        }
