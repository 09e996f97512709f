"""flytekit's real connector services, on loopback and in this process.

flytekit keeps one set of connectors for a process. Here each server has its own, so that two can differ.
"""

import asyncio
import contextvars
import os
import socket
import threading
from collections import Counter, UserDict

os.environ.update(FLYTECTL_CONFIG=os.devnull, FLYTE_PLATFORM_URL="127.0.0.1:9", FLYTE_TELEMETRY_ENABLED="0")

import grpc
from flyteidl.service import agent_pb2_grpc as stubs
from flytekit.extend.backend import connector_service as services
from flytekit.extend.backend.base_connector import ConnectorRegistry

_serving = contextvars.ContextVar("serving", default=None)


class _PerServer(UserDict):
    """Stands in for one of flytekit's tables, and is the table of whichever server is being called."""

    def __init__(self, name):
        self.name, self.outside = name, getattr(ConnectorRegistry, name)

    @property
    def data(self):
        server = _serving.get()
        return server.tables.setdefault(self.name, {}) if server else self.outside


for _name in ("_REGISTRY", "_METADATA"):
    setattr(ConnectorRegistry, _name, _PerServer(_name))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Proxy(grpc.aio.ServerInterceptor):
    """flytekit has no logins: a proxy in front of it refuses them."""

    def __init__(self, server):
        self.server = server

    async def intercept_service(self, continuation, details):
        async def refuse(_request, context):
            await context.abort(code, "the token has expired")

        name = details.method.rpartition("/")[2]
        self.server.calls[name] += 1
        code = self.server.refusals.get(name)
        return grpc.unary_unary_rpc_method_handler(refuse) if code else await continuation(details)


class ConnectorServer:
    """Serves flytekit connectors between `start` and `stop`, or in a `with`, always on the same port.

    `metadata` is whether it has the metadata service, or a servicer to use in place of flytekit's.
    `tls` is a key and a certificate, as PEM. flytekit takes connectors of one `name` to be all
    synchronous or all asynchronous. `refusals` has the code that a call, by its name, gets instead.
    """

    _loop = None

    def __init__(self, *connectors, metadata=True, port=None, tls=None):
        self.metadata, self.tls = metadata, tls
        self.port = port or free_port()
        self.endpoint = f"127.0.0.1:{self.port}"
        self.tables, self.refusals, self.calls = {}, {}, Counter()
        self._server = None
        for connector in connectors:
            self.register(connector)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def register(self, connector):
        token = _serving.set(self)
        ConnectorRegistry.register(connector, override=True)
        _serving.reset(token)

    def start(self):
        self._await(self._start())
        return self

    def stop(self):
        if self._server:
            self._await(self._server.stop(None))
            self._server = None

    @classmethod
    def _await(cls, coroutine):
        if ConnectorServer._loop is None:
            ConnectorServer._loop = asyncio.new_event_loop()
            threading.Thread(target=cls._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(coroutine, cls._loop).result(60)

    async def _start(self):
        _serving.set(self)  # The tasks that answer calls inherit this context.
        server = self._server = grpc.aio.server(interceptors=[_Proxy(self)])
        stubs.add_AsyncAgentServiceServicer_to_server(services.AsyncConnectorService(), server)
        stubs.add_SyncAgentServiceServicer_to_server(services.SyncConnectorService(), server)
        if self.metadata:
            servicer = services.ConnectorMetadataService() if self.metadata is True else self.metadata
            stubs.add_AgentMetadataServiceServicer_to_server(servicer, server)
        if self.tls:
            server.add_secure_port(self.endpoint, grpc.ssl_server_credentials([self.tls]))
        else:
            server.add_insecure_port(self.endpoint)
        await server.start()
