"""A hub with no proxy and no logins, set up from values.json as the Zero to JupyterHub chart would."""

import json
import os

from jupyterhub.proxy import Proxy


class NoProxy(Proxy):
    """The tests call the hub's API directly."""

    should_start = False

    async def add_route(self, routespec, target, data):
        pass

    async def delete_route(self, routespec):
        pass

    async def get_all_routes(self):
        return {}


with open("values.json") as file:
    values = json.load(file)
user = values["singleuser"]

c.JupyterHub.proxy_class = NoProxy
c.JupyterHub.authenticator_class = "null"
c.JupyterHub.spawner_class = "kubespawner.KubeSpawner"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:" + os.environ["PORT"]
c.JupyterHub.services = [{"name": "test", "api_token": os.environ["TOKEN"]}]
c.JupyterHub.load_roles = [{"name": "test", "services": ["test"], "scopes": ["admin:users", "admin:servers"]}]
c.JupyterHub.tornado_settings = {"slow_spawn_timeout": 0}

c.KubeSpawner.namespace = os.environ["NAMESPACE"]
c.KubeSpawner.image = os.environ["IMAGE"]
c.KubeSpawner.cmd = ["jupyterhub-singleuser"]
c.KubeSpawner.poll_interval = 2

c.KubeSpawner.consecutive_failure_limit = values["hub"]["consecutiveFailureLimit"]
c.KubeSpawner.start_timeout = user["startTimeout"]
c.KubeSpawner.extra_labels = user["extraLabels"]
c.KubeSpawner.cpu_guarantee = user["cpu"]["guarantee"]
c.KubeSpawner.mem_guarantee = user["memory"]["guarantee"]
c.KubeSpawner.mem_limit = user["memory"]["limit"]
c.KubeSpawner.extra_resource_limits = user["extraResource"]["limits"]
for code in values["hub"]["extraConfig"].values():
    exec(code)
