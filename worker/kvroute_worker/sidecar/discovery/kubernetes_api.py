"""Calls to Kubernetes's API server, with a Pod's service account or the user's kubeconfig."""

import base64
import os
import ssl
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import yaml

from kvroute_protocols.user_files import open_text
from kvroute_worker.sidecar.discovery.source import SourceError, url_of

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
TIMEOUT_S = 10.0
# An event is one line, which holds a whole object. The server stores none above 1.5 MiB.
_MAX_LINE_BYTES = 4 * 2**20


class Status(msgspec.Struct):
    """The body of a refusal."""

    code: int = 0
    message: str = ""


class RefusedError(SourceError):
    """The API server answered with an error status."""

    def __init__(self, status: Status) -> None:
        super().__init__(f"the API server answered {status.code} ({status.message[:400]})")
        self.code = status.code


class KubernetesApi:
    """A client of the API server, with one connection for each call."""

    def __init__(self) -> None:
        """Find credentials as kubectl does (KUBECONFIG, ~/.kube/config, the Pod), or raise SourceError."""
        self._token, self._token_file = "", None
        named = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
        paths = [each for each in named or [Path(os.path.expanduser("~/.kube/config"))] if each.is_file()]
        host = os.environ.get("KUBERNETES_SERVICE_HOST")
        if not paths and not host:
            raise SourceError("this is not a Pod, and there is no kubeconfig. Set KUBECONFIG")
        try:
            if paths:
                self._use_kubeconfig(paths)
            elif host:
                port = int(os.environ.get("KUBERNETES_SERVICE_PORT", 443))
                self._server = url_of(host, port).replace("http", "https", 1)
                self._tls = _trusting((SERVICE_ACCOUNT / "ca.crt").read_text())
                self._token_file = SERVICE_ACCOUNT / "token"
        except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
            # YAML's message quotes the file, which holds credentials.
            cause = "it is not YAML" if isinstance(error, yaml.YAMLError) else repr(error)
            raise SourceError(f"{paths[0] if paths else SERVICE_ACCOUNT} cannot be used ({cause})") from None

    @asynccontextmanager
    async def call(
        self, method: str, path: str, *, timeout_s: float = TIMEOUT_S, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Make a request. Any failure, even while reading, is a SourceError. A PATCH is a merge patch."""
        timeout = aiohttp.ClientTimeout(total=timeout_s, sock_connect=TIMEOUT_S / 5)
        try:
            # The token in a file is replaced while we run.
            token = self._token_file.read_text().strip() if self._token_file else self._token
            headers = {"authorization": f"Bearer {token}"} if token else {}
            headers |= {"content-type": "application/merge-patch+json"} if method == "PATCH" else {}
            async with (
                aiohttp.ClientSession(timeout=timeout, read_bufsize=_MAX_LINE_BYTES) as session,
                session.request(
                    method, self._server + path, headers=headers, ssl=self._tls, **options
                ) as response,
            ):
                if response.status not in (200, 201):
                    message = response.reason or ""
                    with suppress(msgspec.DecodeError):
                        message = msgspec.json.decode(await response.read(), type=Status).message
                    raise RefusedError(Status(response.status, message))
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            raise SourceError(f"the call to {self._server} failed ({str(error) or 'no answer'})") from None

    def _use_kubeconfig(self, paths: list[Path]) -> None:
        """Take the server, its certificate and the credentials from the current context."""
        configs = []
        for path in paths:
            with open_text(path.open("rb")) as file:
                configs.append((path.parent, yaml.safe_load(file) or {}))

        def find(kind: str, name: str) -> tuple[Path, dict[str, Any]]:
            """Return the entry from the first file that has it, and the folder its paths start from."""
            for folder, config in configs:
                for each in config.get(f"{kind}s") or []:
                    if each["name"] == name:
                        return folder, each[kind] or {}
            raise ValueError(f"no {kind} is named {name!r}")

        current = next((name for _, config in configs if (name := config.get("current-context"))), "")
        context = find("context", current)[1]
        folder, cluster = find("cluster", context["cluster"])
        self._server = cluster["server"].rstrip("/")
        authority = _pem(folder, cluster, "certificate-authority")
        self._tls = _trusting(authority) if authority else ssl.create_default_context()
        if cluster.get("insecure-skip-tls-verify"):
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        folder, user = find("user", context["user"]) if context.get("user") else (folder, {})
        if user.get("exec") or user.get("auth-provider"):
            raise ValueError("its user signs in through a plugin. Give it a token or a client certificate")
        self._token = user.get("token", "")
        self._token_file = folder / user["tokenFile"] if user.get("tokenFile") else None
        if certificate := _pem(folder, user, "client-certificate"):
            # The ssl module reads a key only from a file.
            with tempfile.NamedTemporaryFile("w") as both:
                print(certificate, _pem(folder, user, "client-key"), sep="\n", file=both, flush=True)
                self._tls.load_cert_chain(both.name)


def _trusting(authority_pem: str) -> ssl.SSLContext:
    """Return a TLS context that trusts the cluster's own certificate authority, and no other."""
    if not authority_pem:
        raise ValueError("its certificate authority is empty")
    context = ssl.create_default_context(cadata=authority_pem)
    # Python 3.13 demands extensions that the certificates of older EKS clusters lack. kubectl does not.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _pem(folder: Path, entry: dict[str, Any], field: str) -> str:
    if data := entry.get(f"{field}-data"):
        return base64.b64decode(data).decode()
    return Path(folder, entry[field]).read_text() if entry.get(field) else ""
