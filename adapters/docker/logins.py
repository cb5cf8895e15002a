"""The registry logins that `docker login` has saved."""

import base64
import logging
import os
from pathlib import Path

import anyio
import msgspec
from msgspec import Struct

log = logging.getLogger("engine")

_HUB = "https://index.docker.io/v1/"
_TIME_FOR_HELPER = 60.0


class _Saved(Struct):
    auth: str = ""
    identitytoken: str = ""


class _Config(Struct, rename="camel"):
    auths: dict[str, _Saved] = {}
    creds_store: str = ""
    cred_helpers: dict[str, str] = {}


class _Stored(Struct, rename="pascal"):
    username: str
    secret: str


async def login_for(registry: str) -> dict[str, str] | None:
    """The user's credentials, as the daemon takes them. Without any, a pull is anonymous."""
    server = _HUB if registry == "docker.io" else registry
    path = anyio.Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    try:
        config = msgspec.json.decode(await path.read_bytes(), type=_Config)
        if helper := config.cred_helpers.get(server, config.creds_store):
            return await _from_helper(helper, server)
        return _from_file(config, server)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        # Only the kind of error, as its text could quote a secret.
        log.info("The login for %s in %s is unusable (%s).", registry, path, type(error).__name__)
        return None


def _from_file(config: _Config, server: str) -> dict[str, str] | None:
    saved = {_host(key): entry for key, entry in config.auths.items()}.get(_host(server), _Saved())
    if saved.identitytoken:
        return {"identitytoken": saved.identitytoken}
    user, _, password = base64.b64decode(saved.auth).decode().partition(":")
    return {"username": user, "password": password} if user else None


async def _from_helper(helper: str, server: str) -> dict[str, str] | None:
    with anyio.fail_after(_TIME_FOR_HELPER):
        command = [f"docker-credential-{helper}", "get"]
        answer = await anyio.run_process(command, input=server.encode(), check=False)
    if answer.returncode:
        return None
    stored = msgspec.json.decode(answer.stdout, type=_Stored)
    if stored.username == "<token>":
        return {"identitytoken": stored.secret}
    return {"username": stored.username, "password": stored.secret}


def _host(server: str) -> str:
    return server.rpartition("://")[2].partition("/")[0]
