"""Keeps a Ray cluster, adding and killing nodes as lines of JSON on stdin say.

Ray's head queries cloud metadata addresses by default, so this runs only where nothing but
loopback exists. `tests.support.ray_cluster` starts it there.
"""

import json
import os
import socket
import sys


def main():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Ray is started only in a network namespace with nothing but loopback")
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    import ray._private.state
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), {}

    def add(env, **resources):
        os.environ.update(env)
        node = cluster.add_node(
            node_ip_address="127.0.0.1",
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            object_store_memory=80 * 2**20,
            **resources,
        )
        for name in env:
            del os.environ[name]
        nodes[node.node_id] = node
        return {"id": node.node_id, "address": cluster.address, "auth": os.getenv("RAY_AUTH_MODE")}

    def kill(node):
        cluster.remove_node(nodes.pop(node), allow_graceful=False)

    def kill_head():
        cluster.head_node.kill_gcs_server()

    def actors():
        table = cluster.global_state.actor_table(None).values()
        return [
            {"pid": actor["Pid"], "node": actor["Address"]["NodeID"], "state": actor["State"]}
            for actor in table
            if actor["State"] != "DEAD"
        ]

    commands = {"add": add, "kill": kill, "kill_head": kill_head, "actors": actors}
    try:
        for line in sys.stdin:
            name, arguments = json.loads(line)
            print(json.dumps(commands[name](**arguments)), file=answers)
    finally:
        cluster.shutdown()
        ray.shutdown()


if __name__ == "__main__":
    main()
