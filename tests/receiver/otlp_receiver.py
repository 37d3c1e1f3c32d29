"""Receives OTLP traces with OpenTelemetry's own protobuf classes, and shares no code with the agent.

Usage: otlp_receiver.py grpc|http BUSY [CERTIFICATE KEY]

It prints its port, and then a line of JSON for each span that it accepts. It answers its first BUSY requests
with "try again". It refuses for good a request that names the table `unwelcome`, and repeats that request's
headers in its answer. It ends when its input is closed.
"""

import json
import ssl
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock, Thread

import grpc  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status


class Verdict(Enum):
    ACCEPTED = auto()
    BUSY = auto()
    REFUSED = auto()


def plain(value: AnyValue) -> object:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [plain(item) for item in value.array_value.values]
    return getattr(value, str(kind))


def by_key(attributes: Iterable[KeyValue]) -> dict[str, object]:
    return {attribute.key: plain(attribute.value) for attribute in attributes}


def spans_of(request: ExportTraceServiceRequest) -> Iterator[dict[str, object]]:
    for source in request.resource_spans:
        for scope in source.scope_spans:
            for span in scope.spans:
                yield {
                    "name": span.name,
                    "kind": Span.SpanKind.Name(span.kind),
                    "status": Status.StatusCode.Name(span.status.code),
                    "trace_id": span.trace_id.hex(),
                    "span_id": span.span_id.hex(),
                    "parent_id": span.parent_span_id.hex(),
                    "trace_state": span.trace_state,
                    "start": span.start_time_unix_nano,
                    "end": span.end_time_unix_nano,
                    "attributes": by_key(span.attributes),
                    "resource": by_key(source.resource.attributes),
                    "whole": str(span),
                }


class Recorder:
    """Decides on each request, and prints the spans of those that it accepts."""

    def __init__(self, busy_requests: int) -> None:
        self.busy_requests = busy_requests
        self.lock = Lock()

    def take(self, request: ExportTraceServiceRequest, path: str, headers: dict[str, str]) -> Verdict:
        with self.lock:
            if self.busy_requests > 0:
                self.busy_requests -= 1
                return Verdict.BUSY
            if b"unwelcome" in request.SerializeToString():
                return Verdict.REFUSED
            for span in spans_of(request):
                print(json.dumps(span | {"path": path, "headers": headers}), flush=True)
            return Verdict.ACCEPTED


class TraceService:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def Export(
        self, request: ExportTraceServiceRequest, context: grpc.ServicerContext
    ) -> ExportTraceServiceResponse:
        headers = dict(context.invocation_metadata())
        verdict = self.recorder.take(request, "", headers)
        if verdict is Verdict.BUSY:
            context.abort(grpc.StatusCode.UNAVAILABLE, "try again")
        if verdict is Verdict.REFUSED:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(headers))
        return ExportTraceServiceResponse()


def serve_grpc(recorder: Recorder, tls_files: list[str]) -> None:
    server = grpc.server(ThreadPoolExecutor())
    add_TraceServiceServicer_to_server(TraceService(recorder), server)  # type: ignore[no-untyped-call]
    if tls_files:
        certificate, key = (Path(name).read_bytes() for name in tls_files)
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(grace=None)


def serve_http(recorder: Recorder, tls_files: list[str]) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(headers["content-length"])))
            status, body = {
                Verdict.ACCEPTED: (HTTPStatus.OK, ExportTraceServiceResponse().SerializeToString()),
                Verdict.BUSY: (HTTPStatus.SERVICE_UNAVAILABLE, b""),
                Verdict.REFUSED: (HTTPStatus.BAD_REQUEST, f"{self.path} {headers}".encode()),
            }[recorder.take(request, self.path, headers)]
            self.send_response(status)
            self.send_header("Content-Type", "application/x-protobuf")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if tls_files:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls_files[0], tls_files[1])
        server.socket = context.wrap_socket(server.socket, server_side=True)
    Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


def main() -> None:
    protocol, busy_requests, *tls_files = sys.argv[1:]
    serve = {"grpc": serve_grpc, "http": serve_http}[protocol]
    serve(Recorder(int(busy_requests)), tls_files)


if __name__ == "__main__":
    main()
