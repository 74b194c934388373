"""`--metrics-port`."""

from collections.abc import Iterator
from contextlib import contextmanager

from flowlane import GraphError, Run


@contextmanager
def serving_metrics(run: Run, host: str, port: int) -> Iterator[int]:
    """Serve the run's metrics, and yield the port, which the system chooses if it is 0."""
    collector = run.metrics()
    import prometheus_client

    registry = prometheus_client.CollectorRegistry()
    registry.register(collector)
    prometheus_client.ProcessCollector(registry=registry)
    try:
        server, thread = prometheus_client.start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise GraphError(f"cannot serve metrics on {host}, port {port}: {reason}") from None
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
