"""A real Kubernetes control plane on loopback, with the chart installed once for each mode.

Tests import this as well as loading it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import itertools
import json
import os
import ssl
import subprocess
from contextlib import ExitStack, suppress
from functools import cache

import httpx
import pytest
from harness import HERE, eventually, free_port, program
from origin import HOST, READS, HttpOrigin, rule
from pods import Forwarder, Node, Pod
from providers.servers import PASSWORD, USER

CHART = HERE.parent.parent / "deploy/helm/veda"
MODES = ["cooperative", "redirect", "gateway"]
LABEL = {"veda-inject": "true"}
TUNNEL_PORT = 2222
TUNNELS = rule("tunnel", "tunnel = true", host=f"{HOST}:{TUNNEL_PORT}")
TUNNELS += rule("pinned", "tunnel = true", host=f"{HOST}:{TUNNEL_PORT + 2}")
POLICY = READS + TUNNELS
TRUST = '[upstream]\nca = ["/etc/veda-secret/origin-ca.pem"]\n'
GROUPS = {
    "jobs": "apis/batch/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "mutatingwebhookconfigurations": "apis/admissionregistration.k8s.io/v1",
}


def container(name="app", **settings):
    """One that passes `restricted`."""
    security = {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return {"name": name, "image": "agent", "securityContext": security, **settings}


def pod(labels=LABEL, annotations=None, **spec):
    metadata = {"generateName": "agent-", "labels": labels, "annotations": annotations}
    return {"metadata": metadata, "spec": {"containers": [container()], **spec}}


def checked(response):
    assert response.is_success, response.text
    return response.json()


class Cluster:
    def __init__(self, folder, cleanup):
        self.folder, self.cleanup, self.port = folder, cleanup, free_port()
        self.database_port, self.numbers = None, itertools.count()
        server, ca = f"https://127.0.0.1:{self.port}", folder / "certs/apiserver.crt"
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": "kubeconfig"}
        self.run("openssl", "genrsa", "-out", "sa.key", "2048")
        (folder / "tokens.csv").write_text("admin-token,admin,1,system:masters\n")
        access = {"server": server, "certificate-authority": str(ca)}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": access}],
            "users": [{"name": "test", "user": {"token": "admin-token"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        self.spawn(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
        )
        self.spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            "--service-account-key-file=sa.key",
            "--service-account-signing-key-file=sa.key",
            "--service-cluster-ip-range=10.0.0.0/24",
        )

        def is_ready():
            with suppress(OSError, httpx.TransportError):
                self.api = httpx.Client(
                    base_url=server,
                    verify=ssl.create_default_context(cafile=ca),
                    headers={"Authorization": "Bearer admin-token"},
                    trust_env=False,
                    timeout=30,
                )
                return self.api.get("/readyz").is_success

        eventually(is_ready, 90)
        self.spawn(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig",
            "--controllers=deployment,replicaset,job,serviceaccount,root-ca-cert-publisher",
            f"--root-ca-file={ca}",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def spawn(self, name, *words):
        with open(self.folder / f"{name}.log", "w") as log:
            options = {"cwd": self.folder, "env": self.env, "stdout": log, "stderr": log}
            process = subprocess.Popen([program(name), *words], **options)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)

    def run(self, name, *words, status=0, **options):
        options |= {"cwd": self.folder, "env": self.env, "capture_output": True, "text": True}
        done = subprocess.run([program(name), *map(str, words)], **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def path(self, kind, namespace):
        return f"/{GROUPS.get(kind, 'api/v1')}/{f'namespaces/{namespace}/' * bool(namespace)}{kind}"

    def get(self, kind, name, namespace=None):
        return checked(self.api.get(f"{self.path(kind, namespace)}/{name}"))

    def list(self, kind, namespace, labels=""):
        query = {"labelSelector": labels}
        return checked(self.api.get(self.path(kind, namespace), params=query))["items"]

    def post(self, kind, manifest, namespace=None):
        query = {"fieldValidation": "Strict"}
        return self.api.post(self.path(kind, namespace), json=manifest, params=query)

    def patch(self, kind, name, change, namespace=None):
        """A list is a JSON Patch, and anything else a merge patch."""
        style = "json" if isinstance(change, list) else "merge"
        headers = {"Content-Type": f"application/{style}-patch+json"}
        return self.api.patch(f"{self.path(kind, namespace)}/{name}", json=change, headers=headers)

    def namespace(self, stem, standard="restricted"):
        name = f"{stem}-{next(self.numbers)}"
        labels = {f"pod-security.kubernetes.io/{how}": standard for how in ("enforce", "warn")}
        checked(self.post("namespaces", {"metadata": {"name": name, "labels": labels}}))
        eventually(lambda: self.list("serviceaccounts", name) and self.list("configmaps", name), 30)
        return name

    def token(self, manifest, audience):
        """A token that is bound to this pod, as a kubelet asks for it."""
        metadata, account = manifest["metadata"], manifest["spec"]["serviceAccountName"]
        bound = {"kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
        request = {"spec": {"audiences": [audience] if audience else [], "boundObjectRef": bound}}
        answer = self.post(f"serviceaccounts/{account}/token", request, metadata["namespace"])
        return checked(answer)["status"]["token"]


class Release:
    """The chart in a `restricted` namespace, governing one that is open and one that is not."""

    def __init__(self, cluster, **values):
        self.cluster, self.home = cluster, cluster.namespace("veda")
        self.name = self.home
        self.open = cluster.namespace("open", "privileged")
        self.restricted = cluster.namespace("restricted")
        # The releases share a cluster.
        self.values = {"namespaces": [self.open, self.restricted], "refuseElsewhere": False}
        self.installed = self.upgrade(**values)

    def upgrade(self, **values):
        self.values |= values
        words = ["upgrade", "--install", "--force-conflicts", self.name, CHART, "--values=-"]
        return self.cluster.run("helm", *words, "-n", self.home, input=json.dumps(self.values))

    def own(self, kind, component):
        return self.cluster.get(kind, f"{self.name}-{component}", self.home)

    def own_pod(self, component):
        """One that the component's Deployment has made."""
        labels = f"app.kubernetes.io/component={component}"
        return eventually(lambda: self.cluster.list("pods", self.home, labels))[0]

    def start_injector(self, node):
        """Runs the Deployment's pod. The API server checks it by its Service's name."""
        name, cluster = f"{self.name}-injector", self.cluster
        self.injector = node.cleanup.enter_context(Pod(node, self.own_pod("injector")))
        self.injector.start("injector")
        forwarder = Forwarder(lambda: node.connect(self.injector.address, 8443))
        self.injector_port = node.cleanup.enter_context(forwarder).port
        local = {"spec": {"type": "ExternalName", "externalName": "localhost"}}
        checked(cluster.patch("services", name, local, self.home))
        port = {"path": "/webhooks/0/clientConfig/service/port", "value": self.injector_port}
        checked(cluster.patch("mutatingwebhookconfigurations", name, [{"op": "add", **port}]))
        eventually(lambda: "veda/mode" in self.submit(pod()).text)

    def submit(self, manifest, namespace=None):
        return self.cluster.post("pods", manifest, namespace or self.open)

    def admit(self, manifest=None, namespace=None):
        return checked(self.submit(manifest or pod(), namespace))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with ExitStack() as cleanup:
        yield Cluster(tmp_path_factory.mktemp("cluster"), cleanup)


@pytest.fixture(scope="session")
def node(tmp_path_factory, cluster):
    with Node(tmp_path_factory.mktemp("node"), cluster) as instance:
        yield instance


@pytest.fixture(scope="session")
def origins(node, pki):
    with HttpOrigin() as plain, HttpOrigin(pki.server_context(HOST)) as secure:
        node.publish(80, plain)
        node.publish(443, secure)
        yield {"http": plain, "https": secure}


@pytest.fixture(scope="session")
def fleet_database(cluster, postgres):
    """Makes an empty database, and gives the URL that pods reach it by."""
    cluster.database_port = int(postgres.rpartition(":")[2])

    def create():
        name, server = f"fleet_{next(cluster.numbers)}", f"postgres://{USER}:{PASSWORD}@"
        cluster.run("psql", f"{server}{postgres}/postgres", "-c", f"CREATE DATABASE {name}")
        return f"{server}127.0.0.1:5432/{name}"

    return create


@pytest.fixture(scope="session")
def install(cluster, node, pki, origins):
    def install(**values):
        secrets = {"origin-ca.pem": pki.ca.read_text(), "API_KEY": "the key to an API"}
        release = Release(cluster, **{"policy": POLICY + TRUST, "secrets": secrets, **values})
        release.start_injector(node)
        return release

    return install


@pytest.fixture(scope="session")
def releases(install, fleet_database):
    """The release of a mode. That of the default mode has no database."""

    @cache
    def release(mode):
        return install() if mode == "redirect" else install(mode=mode, databaseUrl=fleet_database())

    return release
