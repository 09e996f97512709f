import asyncio
import contextlib
import datetime
import ipaddress
import json
import socket
import socketserver
import subprocess
import sys
import threading
from collections import Counter

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flyteidl.admin import agent_pb2
from flyteidl.service.agent_pb2_grpc import AgentMetadataServiceServicer, AgentMetadataServiceStub

from arraynode.executors.agents import watcher
from arraynode.executors.agents.registry import AgentRegistry
from arraynode.executors.agents.routes import Health, State, Waiting
from tests.cli.shell import Shell
from tests.executors.agents.servers import ConnectorServer
from tests.serving import Serving
from tests.waiting import until

# isort: split
from flytekit.extend.backend.base_connector import AsyncConnectorBase, ResourceMeta, SyncConnectorBase


class Slow(AsyncConnectorBase):
    name = "slow"
    create = get = delete = None

    def __init__(self, task_type, version=0):
        super().__init__(task_type_name=task_type, task_type_version=version, metadata_type=ResourceMeta)


class Quick(SyncConnectorBase):
    name = "quick"
    do = None


class Moody(AgentMetadataServiceServicer):
    """A metadata service as old agents have it, with no versions, which can be told to misbehave."""

    mood = "well"

    async def ListAgents(self, request, context):  # noqa: N802
        if self.mood == "hung":
            await asyncio.Event().wait()
        if self.mood == "broken":
            await context.abort(grpc.StatusCode.INTERNAL, "no\n\x1b[2Jluck")
        return agent_pb2.ListAgentsResponse(agents=[agent_pb2.Agent(supported_task_types=["old"])])


class Fleet:
    def __init__(self, path):
        self.path, self.servers, self.registries = path, {}, []

    def add(self, name, *connectors, up=True, **options):
        self.servers[name] = server = ConnectorServer(*connectors, **options)
        return server.start() if up else server

    def write(self, each=None, **section):
        agents = {
            name: {"endpoint": f"dns:///{server.endpoint}", "insecure": True, **(each or {}).get(name, {})}
            for name, server in self.servers.items()
        }
        section = {"defaultAgent": agents.pop("defaultAgent", None), "agents": agents, **section}
        self.path.write_text(json.dumps({"plugins": {"agent-service": {"pollInterval": "50ms", **section}}}))

    def watch(self, each=None, **section):
        self.write(each, **section)
        self.registries.append(registry := AgentRegistry(self.path))
        until(lambda: State.UNKNOWN not in [health.state for health in registry.health().values()])
        return registry


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr("arraynode.executors.agents.registry.FILE_CHECK_SECONDS", 0.05)
    fleet = Fleet(tmp_path / "agents.yaml")
    yield fleet
    for registry in fleet.registries:
        registry.close()
    for server in fleet.servers.values():
        server.stop()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("arraynode-agent-wat")]


def picked(registry, task_type, version=0):
    target = registry.pick(task_type, version)
    return None if isinstance(target, Waiting) else target.agent.id


def shares(registry, task_type):
    return Counter(picked(registry, task_type) for _ in range(6))


def health(registry, name):
    return next(health for agent, health in registry.health().items() if agent.id == name)


def test_routes_move_to_a_late_agent_within_one_poll_and_stay_when_it_stops(fleet, monkeypatch):
    """The test lets each poll go, so many failures in a row have had no time to back off from."""
    turn, ended, real_poll = threading.Semaphore(), [], watcher._poll

    def poll_in_turn(channel, timeout_seconds, last):
        if timeout_seconds != 59:
            return real_poll(channel, timeout_seconds, last)
        turn.acquire()
        ended.append(found := real_poll(channel, timeout_seconds, last))
        return found

    monkeypatch.setattr(watcher, "_poll", poll_in_turn)
    fleet.add("defaultAgent", Slow("query"), metadata=False)
    late = fleet.add("late", Slow("query"), up=False)
    try:
        registry = fleet.watch({"late": {"timeouts": {"ListAgents": "59s"}}})
        turn.release(5)
        until(lambda: len(ended) == 6)
        assert shares(registry, "query") == {"defaultAgent": 6}

        late.start()
        turn.release()
        until(lambda: len(ended) == 7)
        assert ended[-1].state is State.UP
        until(lambda: shares(registry, "query") == {"late": 6})
        channel = registry.channel(registry.agent_at(late.endpoint))
        assert AgentMetadataServiceStub(channel).ListAgents(agent_pb2.ListAgentsRequest(), timeout=30).agents
        routes = registry.routes()

        late.stop()
        turn.release()
        until(lambda: health(registry, "late").state is State.DOWN)
        assert registry.routes() == routes
        assert "is down: late at" in registry.pick("query", 0).reason
    finally:
        turn.release(10_000)


def test_a_late_agent_wakes_what_waits_even_if_another_subscriber_fails(fleet):
    late = fleet.add("late", Quick("ping"), up=False)
    registry, woken = fleet.watch(), []
    assert registry.pick("ping", 0) == Waiting("no agent serves task type 'ping', version 0")
    registry.subscribe(lambda: 1 / 0)
    registry.subscribe(lambda: woken.append(picked(registry, "ping")))
    late.start()
    until(lambda: "late" in woken)


def test_the_order_is_discovery_then_named_then_supported_then_default(fleet):
    fleet.add("defaultAgent", metadata=False)
    fleet.add("mute", metadata=False)
    fleet.add("vocal", Slow("a"), Slow("a", 2), Quick("v", 1))
    registry = fleet.watch(
        {"mute": {"isSync": True}, "vocal": {"isSync": True}},
        agentForTaskTypes={"a": "mute", "b": "mute"},
        supportedTaskTypes=["a", "b", "c"],
    )
    expected = {
        ("a", 0): ("vocal", False),
        ("a", 1): ("mute", True),
        ("a", 2): ("vocal", False),
        ("b", 0): ("mute", True),
        ("c", 0): ("defaultAgent", False),
        ("v", 0): ("defaultAgent", False),
        ("v", 1): ("vocal", True),
    }
    targets = {key: registry.pick(*key) for key in expected}
    assert {key: (target.agent.id, target.is_sync) for key, target in targets.items()} == expected


def test_work_is_spread_unless_one_agent_is_named_and_passes_over_one_that_is_down(fleet):
    servers = {name: fleet.add(name, Slow("free"), Slow("tied")) for name in "abc"}
    registry = fleet.watch(agentForTaskTypes={"tied": "b"})
    assert shares(registry, "free") == {"a": 2, "b": 2, "c": 2}
    assert shares(registry, "tied") == {"b": 6}
    servers["b"].stop()
    until(lambda: health(registry, "b").state is State.DOWN)
    assert shares(registry, "free") == shares(registry, "tied") == {"a": 3, "c": 3}


def test_a_failed_call_passes_an_agent_over_until_it_answers_again(fleet):
    fleet.add("a", Slow("query"))
    registry, seen = fleet.watch(pollInterval="1h"), []
    registry.subscribe(lambda: seen.append(picked(registry, "query")))
    with registry._watchers[(agent := registry.pick("query", 0).agent).address]._lock:
        registry.note_failure(agent)
        assert picked(registry, "query") is None
    until(lambda: None in seen and seen[-1] == "a")


def test_nothing_waits_for_agents_that_hang(fleet, monkeypatch):
    monkeypatch.setattr("arraynode.executors.agents.registry.GRACE_SECONDS", 0.1)
    moody, forever = Moody(), {"timeouts": {"ListAgents": "1h"}}
    moody.mood = "hung"
    fleet.add("hung", metadata=moody)
    fleet.add("defaultAgent", metadata=False)
    late = fleet.add("late", Slow("query"), up=False)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        fleet.add("silent", port=silent.getsockname()[1], up=False)
        fleet.write({"hung": forever, "silent": forever})
        woken = []
        with AgentRegistry(fleet.path) as registry:
            registry.subscribe(lambda: woken.append(picked(registry, "query")))
            until(lambda: "defaultAgent" in woken)
            assert registry.ready
            late.start()
            until(lambda: "late" in woken)
            assert health(registry, "hung").state is State.UNKNOWN


def test_work_does_not_go_to_the_default_before_the_others_could_answer(fleet, monkeypatch):
    monkeypatch.setattr("arraynode.executors.agents.registry.GRACE_SECONDS", 3600)
    moody = Moody()
    moody.mood = "hung"
    fleet.add("hung", metadata=moody)
    fleet.add("defaultAgent", Slow("known"))
    fleet.write({"hung": {"timeouts": {"ListAgents": "1h"}}})
    with AgentRegistry(fleet.path) as registry:
        until(lambda: picked(registry, "known"))
        assert not registry.ready
        assert registry.pick("old", 0) == Waiting("the agents have not answered yet")


def test_a_failed_poll_keeps_the_routes(fleet):
    fleet.add("a", metadata=(moody := Moody()))
    registry = fleet.watch({"a": {"defaultTimeout": "500ms"}})
    until(lambda: picked(registry, "old"))
    routes = registry.routes()
    moody.mood = "broken"
    until(lambda: health(registry, "a").detail == "INTERNAL: no [2Jluck" and picked(registry, "old"))
    moody.mood = "hung"
    until(lambda: health(registry, "a").state is State.DOWN)
    assert registry.routes() == routes


def test_a_type_that_an_agent_stops_reporting_loses_its_route(fleet):
    server = fleet.add("a", Slow("before"))
    registry = fleet.watch()
    server.tables.clear()
    server.register(Slow("after"))
    until(lambda: [route.task_type for route in registry.routes()] == ["after"])


def test_a_changed_file_is_picked_up_and_a_broken_one_is_not(fleet, caplog):
    first = fleet.add("first", Slow("query"))
    registry = fleet.watch()
    fleet.path.write_text("agent-service: [")
    until(lambda: "the last good configuration stays" in caplog.text)
    assert "agents.yaml, line 1" in registry.config_error
    fleet.path.unlink()
    until(lambda: "cannot read" in registry.config_error)
    assert picked(registry, "query") == "first"

    with contextlib.ExitStack() as stack:
        stack.callback(fleet.servers.pop("first").stop)
        fleet.add("second", Slow("query"))
        fleet.write()
        until(lambda: shares(registry, "query") == {"second": 6} and registry.config_error is None)
        channel = registry.channel(registry.agent_at(first.endpoint))
        assert AgentMetadataServiceStub(channel).ListAgents(agent_pb2.ListAgentsRequest(), timeout=30).agents
    assert registry.agent_at("127.0.0.1:9") is None


def key_and_certificate():
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=agent"), datetime.timedelta(days=1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret, certificate.public_bytes(pem)


def test_tls_is_used_and_checked_unless_insecure(fleet, tmp_path, monkeypatch):
    trusted = key_and_certificate()
    (tmp_path / "roots.pem").write_bytes(trusted[1])
    monkeypatch.delenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    fleet.add("trusted", Slow("query"), tls=trusted)
    fleet.add("stranger", Slow("query"), tls=key_and_certificate())
    fleet.add("plain", Slow("query"))
    registry = fleet.watch({name: {"insecure": None} for name in fleet.servers})
    assert shares(registry, "query") == {"trusted": 6}
    assert health(registry, "stranger").state is health(registry, "plain").state is State.DOWN


def test_the_command_prints_routes_sources_and_health(fleet, tmp_path):
    fleet.add("defaultAgent", metadata=False)
    fleet.add("sql", Quick("query", 2), Slow("z\x1b[2J"))
    fleet.add("gone", up=False)
    fleet.write(agentForTaskTypes={"query": "sql"}, supportedTaskTypes=["sensor"])
    shell = Shell(tmp_path)
    routes, agents = shell("agents --agents agents.yaml").stdout.split("\n\n")
    assert routes.splitlines() == [
        "TYPE      VERSION  AGENT            MODE   SOURCE",
        "query     2        sql (preferred)  sync   discovery",
        "query     *        sql              async  agentForTaskTypes",
        "sensor    *        defaultAgent     async  supportedTaskTypes",
        r"z\x1b[2J  0        sql              async  discovery",
        "*         *        defaultAgent     async  defaultAgent",
    ]
    assert [line.split()[3] for line in agents.splitlines()] == ["HEALTH", "up", "down", "up"]
    survey = json.loads(shell("agents --agents agents.yaml --json").stdout)
    assert [route["version"] for route in survey["routes"]] == [2, None, None, 0, None]
    assert survey["agents"][2]["detail"] == "no metadata service"
    assert "cannot read" in shell.refused("agents --agents missing.yaml")


def test_without_the_extra_the_command_says_what_to_install():
    script = "import sys; sys.modules['grpc'] = None; from arraynode.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "agents", "--agents", "a"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (
        2,
        "arraynode: agents need grpc: pip install 'arraynode[flyte]'\n",
    )


class ProxyWithNoRoute(Serving, socketserver.ThreadingTCPServer):
    class Handler(socketserver.StreamRequestHandler):
        """Speaks just enough HTTP/2 to answer 404."""

        def handle(self):
            self.rfile.read(24)
            self.wfile.write(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))  # SETTINGS
            while head := self.rfile.read(9):
                self.rfile.read(int.from_bytes(head[:3]))
                if head[3] == 1:  # HEADERS. In HPACK's static table, 13 is `:status 404`.
                    self.wfile.write(bytes([0, 0, 1, 1, 5, *head[5:], 0x80 | 13]))


def test_a_proxys_404_is_not_an_agent_that_serves_nothing():
    last = Health(State.UP, "", {("sql", 0): False})
    with (
        ProxyWithNoRoute(("127.0.0.1", 0), ProxyWithNoRoute.Handler) as proxy,
        grpc.insecure_channel(f"127.0.0.1:{proxy.server_address[1]}") as channel,
    ):
        health = watcher._poll(channel, 60, last)
    assert (health.served, "404" in health.detail) == (last.served, True)
