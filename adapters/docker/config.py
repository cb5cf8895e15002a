"""A container, in the daemon's terms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from adapters.docker import shell
from adapters.warm.sandbox import ARGUMENTS, ENVIRONMENT
from engine.api.python import PythonSpec
from engine.api.sandbox import ContainerSpec

_SHARE_OF_MEMORY = 0.75


class Host(Struct, frozen=True):
    """The machine that the daemon runs on."""

    memory: int
    cpus: int
    gateway: str


def container_config(
    spec: ContainerSpec, host: Host, gpus: Sequence[str], labels: Mapping[str, str]
) -> dict[str, Any]:
    environment = {**spec.environment, **_gpu_variables(gpus), **_proxy_variables(spec, host)}
    command = ["bash", "-c", shell.PROGRAM, "sandbox", str(math.ceil(spec.lifetime))]
    return {
        **_first_process(spec.image, command, environment, labels),
        "WorkingDir": spec.workdir,
        "HostConfig": _host_config(spec, host, gpus),
    }


def _host_config(spec: ContainerSpec, host: Host, gpus: Sequence[str]) -> dict[str, Any]:
    memory = spec.memory or int(host.memory * _SHARE_OF_MEMORY)
    request = {"Driver": "nvidia", "DeviceIDs": list(gpus), "Capabilities": [["gpu"]]}
    return {
        **_confined(memory, spec.processes),
        "NetworkMode": "bridge" if spec.network else "none",
        "NanoCpus": int(min(spec.cpus or 0, host.cpus) * 1e9),
        "ShmSize": spec.shared_memory or 0,
        "DeviceRequests": [request] if gpus else [],
    }


def warm_config(spec: PythonSpec, image: str, labels: Mapping[str, str]) -> dict[str, Any]:
    # The supervisor limits each program. These are in case it fails, and leave room for examiners.
    memory, processes = 4 * spec.memory + 2 * spec.disk, spec.processes + 16
    scratch = f"rw,exec,nosuid,nodev,mode=1777,size={spec.disk}"
    environment = {**ENVIRONMENT, **_gpu_variables(())}
    return {
        **_first_process(image, ["python3", *ARGUMENTS], environment, labels),
        "WorkingDir": "/",
        "HostConfig": {
            **_confined(memory, processes),
            "ReadonlyRootfs": True,
            "IpcMode": "none",
            "Tmpfs": {"/tmp": scratch, "/dev/shm": scratch},
            "CapDrop": ["ALL"],
            "CapAdd": ["SETUID", "SETGID"],  # the supervisor gives up root before all else
            "SecurityOpt": ["no-new-privileges"],
        },
    }


def _first_process(
    image: str, command: list[str], environment: Mapping[str, str], labels: Mapping[str, str]
) -> dict[str, Any]:
    """It takes orders from its input, which closes when the engine is gone."""
    return {
        "Image": image,
        "Entrypoint": command,
        "User": "0",
        "Env": [f"{name}={value}" for name, value in environment.items()],
        "Labels": dict(labels),
        "OpenStdin": True,
        "StdinOnce": True,
        "Healthcheck": {"Test": ["NONE"]},
    }


def _confined(memory: int, processes: int) -> dict[str, Any]:
    return {
        "AutoRemove": True,
        "Init": False,  # our command must be process 1, whatever the daemon's default
        "LogConfig": {"Type": "none"},  # or a flood of output would fill the host's disk
        "NetworkMode": "none",
        "Memory": memory,
        "MemorySwap": memory,
        "PidsLimit": processes,
    }


def _gpu_variables(gpus: Sequence[str]) -> dict[str, str]:
    if not gpus:
        # CUDA images ask for every GPU, and get them where NVIDIA's runtime is the default.
        return {"NVIDIA_VISIBLE_DEVICES": "void"}
    return {
        "NVIDIA_VISIBLE_DEVICES": ",".join(gpus),
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
    }


def _proxy_variables(spec: ContainerSpec, host: Host) -> dict[str, str]:
    if spec.proxy_port is None:
        return {}
    url = f"http://{host.gateway}:{spec.proxy_port}"
    lower = {
        "http_proxy": url,
        "https_proxy": url,
        "no_proxy": f"localhost,127.0.0.1,{host.gateway}",
    }
    return {**lower, **{name.upper(): value for name, value in lower.items()}}
