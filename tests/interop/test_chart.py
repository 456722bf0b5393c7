"""The Helm chart, installed on a real API server, and its own pods run as it describes them."""

import base64
import json
import tomllib

import pytest
from cluster import CHART, MODES, POLICY, TRUST, Release, checked, pod
from harness import eventually
from origin import DENIED_HOST, GREETING, URL, rule
from pods import CURL, Pod

pytest_plugins = ["cluster", "providers.servers"]

DATABASE = "postgres://veda@127.0.0.1/veda"


@pytest.mark.parametrize("mode", MODES)
def test_the_chart_is_valid_and_its_pods_are_restricted(cluster, releases, mode):
    release = releases(mode)
    values = {"input": json.dumps(release.values)}
    cluster.run("helm", "lint", "--strict", CHART, "--values=-", **values)
    rendered = cluster.run(
        "helm", "template", "other", CHART, "--values=-", "-n", release.home, **values
    )
    words = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"]
    cluster.run("kubectl", *words, input=rendered.stdout)
    assert f"Mode: {mode}" in release.installed.stdout
    components = {"redirect": [], "cooperative": ["console"], "gateway": ["console", "gateway"]}
    for component in ["injector", *components[mode]]:
        assert "initContainers" not in release.own_pod(component)["spec"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"namespaces": []}, "list the namespaces"),
        ({"namespaces": ["veda"]}, "the release's own"),
        ({"mode": "enforce"}, "/mode"),
        ({"mod": "gateway"}, "'mod' not allowed"),
        ({"mode": "gateway"}, "needs a database"),
        ({"mode": "cooperative", "blockDns": True}, "only in redirect mode"),
        ({"policy": "[[rule]"}, "not TOML"),
        ({"existingSecret": "mine", "databaseUrl": DATABASE}, "in that Secret"),
    ],
)
def test_mistaken_values_are_refused(cluster, values, complaint):
    text = json.dumps({"namespaces": ["agents"], **values})
    words = ["template", "veda", CHART, "-n", "veda", "--values=-"]
    assert complaint in cluster.run("helm", *words, input=text, status=1).stderr


def test_with_secrets_of_your_own_nothing_is_generated(cluster):
    values = {
        "namespaces": ["agents"],
        "existingSecret": "keys",
        "injector": {"tls": {"existingSecret": "tls"}},
        "console": {"existingSecret": "tokens"},
    }
    words = ["template", "veda", CHART, "--values=-"]
    first, second = (cluster.run("helm", *words, input=json.dumps(values)).stdout for _ in range(2))
    assert first == second
    assert "kind: Secret" not in first


def test_keys_outlive_an_upgrade_and_an_uninstall(cluster):
    release = Release(cluster, databaseUrl=DATABASE)

    def generated():
        hook = cluster.get("mutatingwebhookconfigurations", f"{release.name}-injector")
        secrets = [release.own("secrets", name)["data"] for name in ("keys", "injector", "console")]
        return [*secrets, hook["webhooks"][0]["clientConfig"]["caBundle"]]

    before, added = generated(), cluster.namespace("added")
    release.upgrade(namespaces=[release.open, added])
    assert generated() == before
    assert cluster.get("secrets", f"{release.name}-keys", added)["data"] == before[0]
    assert not cluster.list("secrets", release.restricted)
    cluster.run("helm", "uninstall", release.name, "-n", release.home)
    assert release.own("secrets", "keys")["data"] == before[0]
    assert not cluster.list("secrets", added)


def test_a_labelled_pod_never_starts_unwatched(cluster):
    release, elsewhere = Release(cluster, refuseElsewhere=True), cluster.namespace("elsewhere")
    try:
        # This release's injector does not run.
        eventually(lambda: "failed calling webhook" in release.submit(pod()).text)
        eventually(lambda: "not among veda's" in release.submit(pod(), elsewhere).text)
        release.admit(pod(labels={}))
        release.own_pod("injector")
    finally:
        cluster.run("helm", "uninstall", release.name, "-n", release.home)
    eventually(lambda: release.submit(pod(), elsewhere).is_success)


def test_the_label_cannot_change_later(cluster, releases):
    release = releases("gateway")
    governed, plain = release.admit(), release.admit(pod(labels={}))

    def label(manifest, **labels):
        change = {"metadata": {"labels": labels}}
        return cluster.patch("pods", manifest["metadata"]["name"], change, release.open)

    assert "cannot be changed" in label(governed, **{"veda-inject": None}).text
    assert "cannot be changed" in label(plain, **{"veda-inject": "true"}).text
    checked(label(governed, team="billing"))


def test_a_running_pod_reloads_the_policy(install, node):
    release = install(mode="cooperative")
    with Pod(node, release.admit()) as agent:
        assert "NO_MATCHING_RULE" in agent.curl(f"http://{DENIED_HOST}/")
        release.upgrade(policy=POLICY + rule("more", host=DENIED_HOST) + TRUST)
        agent.sync_volumes()
        eventually(lambda: agent.curl(f"http://{DENIED_HOST}/") == GREETING)


def test_gateway_mode_keeps_keys_from_the_agents_and_confines_them(cluster, releases):
    release = releases("gateway")
    assert not cluster.list("secrets", release.restricted)
    (policy,) = (each["spec"] for each in cluster.list("networkpolicies", release.restricted))
    assert policy["podSelector"] == {"matchLabels": {"veda-inject": "true"}}
    ports = [[port["port"] for port in each["ports"]] for each in policy["egress"]]
    assert ports == [[3128], [53, 53]]
    (peer,) = policy["egress"][0]["to"]
    labels = release.own_pod("gateway")["metadata"]["labels"]
    assert peer["podSelector"]["matchLabels"].items() <= labels.items()
    assert list(peer["namespaceSelector"]["matchLabels"].values()) == [release.home]
    config = tomllib.loads(release.own("configmaps", "gateway")["data"]["veda.toml"])
    assert config["rule"] == tomllib.loads(POLICY)["rule"]


@pytest.fixture(scope="module")
def gateway(releases, node):
    release = releases("gateway")
    with Pod(node, release.own_pod("gateway")) as running:
        running.start("gateway")
        node.expose(release.own("services", "gateway"), running)
        yield running


@pytest.fixture(scope="module")
def relayed(releases, node, gateway):
    release = releases("gateway")
    with Pod(node, release.admit(namespace=release.restricted)) as running:
        yield running


def test_the_gateway_knows_an_agent_by_its_service_account(gateway, relayed, origins):
    assert relayed.curl(f"{URL}/relayed") == GREETING
    assert "NO_MATCHING_RULE" in relayed.curl(f"http://{DENIED_HOST}/")
    assert relayed.curl("http://origin.test/relayed") == GREETING
    for origin in origins.values():
        assert "Proxy-Authorization" not in origin.requests[-1].headers
    agent = f"system:serviceaccount:{relayed.namespace}:default"
    eventually(lambda: agent in gateway.execute("gateway", "veda", "log", "--json"))


def test_the_gateway_refuses_other_tokens(cluster, releases, gateway, relayed):
    release = releases("gateway")
    proxy = ["--proxy", f"{release.name}-gateway.{release.home}.svc:3128"]

    def status(token):
        header = ["--proxy-header", f"Proxy-Authorization: Bearer {token}"] if token else []
        words = [*proxy, *header, "-o", "/dev/null", "-w", "%{http_code}", "http://origin.test/"]
        return relayed.execute("app", *CURL, *words)

    assert status(cluster.token(relayed.manifest, "veda")) == "200"
    assert status(None) == "407"
    assert status(cluster.token(relayed.manifest, None)) == "407"
    assert status(cluster.token(gateway.manifest, "veda")) == "407"


def test_a_relay_outlives_its_gateway(gateway, relayed):
    """The new process has an empty home, and must still have the CA that the pod trusts."""
    gateway.stop()
    gateway.execute("gateway", "rm", "-r", "/var/lib/veda/home")
    gateway.start("gateway")
    assert relayed.curl(URL) == GREETING


def test_the_console_shows_the_calls_of_other_pods(releases, node, relayed):
    release = releases("gateway")
    token = base64.b64decode(release.own("secrets", "console")["data"]["admin"]).decode()
    assert relayed.curl(URL) == GREETING
    with Pod(node, release.own_pod("console")) as console:
        console.start("console")
        assert console.get(3101, "/api/calls").status_code == 401
        headers = {"Authorization": f"Bearer {token}"}
        eventually(
            lambda: relayed.namespace in console.get(3101, "/api/calls", headers=headers).text
        )
