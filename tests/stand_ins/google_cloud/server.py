"""The HTTP server, and all that a request passes before an API sees it."""

import contextlib
import re
import socket
import threading
import traceback
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from . import iam
from .project import NUMBER, PROJECT
from .rest import ApiError, Request, as_reply

FAULT_MESSAGES = {429: "Too many requests.", 503: "The service is currently unavailable."}


@dataclass
class Fault:
    method: str
    path: str
    status: int
    times: int
    after: bool


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    daemon_threads = False  # so that closing waits for them

    def __init__(self, google, services, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults = []
        self.connections = set()
        self._google = google
        self._services = services
        self._thread = threading.Thread(target=self.serve_forever, args=(0.02,), name="google-apis", daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        self.connections.discard(request)
        super().shutdown_request(request)

    def answer(self, request):
        try:
            with self._google.lock:
                return self._answer_or_fail(request)
        except ApiError as error:
            return error.reply()
        except Exception as error:
            self._google.defects.append(error)
            return ApiError(501, traceback.format_exc()).reply()

    def _answer_or_fail(self, request):
        if request.path != iam.TOKEN_PATH:
            self._google.requests.append((request.method, request.path))
        for fault in self.faults:
            if fault.times > 0 and fault.method == request.method and re.search(fault.path, request.path):
                fault.times -= 1
                if fault.after:
                    self._dispatch(request)
                raise ApiError(fault.status, FAULT_MESSAGES.get(fault.status, "Internal error encountered."))
        return self._dispatch(request)

    def _dispatch(self, request):
        google = self._google
        if (request.method, request.path) == ("POST", iam.TOKEN_PATH):
            return google.tokens.exchange(request)
        service, route, arguments = self._find(request)
        if not google.tokens.accepts(request.headers.get("Authorization")):
            raise iam.unauthenticated()
        if (payer := request.headers.get("x-goog-user-project", PROJECT)) != PROJECT:
            raise iam.other_payer(service, payer, "serviceusage.services.use" in google.denied)
        if service in google.disabled or google.lags(service):
            raise iam.service_disabled(service)
        project = re.search(r"/projects/([^/:]+)", request.path)
        if route.permission in google.tpus.denied_to(request) or (project and project[1] not in (PROJECT, NUMBER, "-")):
            raise iam.permission_denied(route.permission or "resourcemanager.projects.get", project and project[1])
        return as_reply(route.answer(request, *map(unquote, arguments)))

    def _find(self, request):
        for service, routes in self._services.items():
            for route in routes:
                if route.method == request.method and (match := re.fullmatch(route.pattern, request.path)):
                    return service, route, match.groups()
        raise ApiError(404, f"The stand-in has no {request.method} {request.path}.")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Tests kill their clients.
            super().handle()

    def serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(url.query))
        reply = self.server.answer(Request(self.command, url.path, query, self.headers, body, url.query))
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply.body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def log_message(self, *_):
        pass
