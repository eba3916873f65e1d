"""etcd, the API server, its controllers and CoreDNS, all on loopback."""

import json
import os
import secrets
import socket
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, suppress

from support.deployment import output_of, program
from support.sidecar import wait_until

PATIENCE = 300.0
_SERVER = "https://127.0.0.1:6443"
_CONTROLLERS = "deployment,replicaset,endpointslice,serviceaccount,garbagecollector,disruption"


class ControlPlane:
    def __init__(self, folder):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-kubernetes`"
        self._folder, self._token = folder, secrets.token_hex(16)
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kc"),
        }
        self._processes = {}
        with ExitStack() as self._cleanup:
            self._start_api_server()
            self._start(
                "kube-controller-manager",
                f"--kubeconfig kc --leader-elect=false --secure-port 0 --controllers {_CONTROLLERS}",
            )
            (folder / "Corefile").write_text(
                ".:53 {\nbind 127.0.0.1\nkubernetes cluster.local {\nkubeconfig kc test\nttl 1\n}\n}\n"
            )
            self._start("coredns", "-conf Corefile")
            self._wait_for("/api/v1/namespaces/default/serviceaccounts/default")
            self._cleanup = self._cleanup.pop_all()

    def close(self):
        self._cleanup.close()

    def run(self, name, *arguments, **options):
        """helm or kubectl, which know of no other cluster."""
        return output_of(program(name), *arguments, env=self._environment, **options)

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(_SERVER + path, data, headers, method=method)
        with self._opener.open(request, timeout=60) as reply:
            return json.load(reply)

    def _start_api_server(self):
        folder = self._folder
        output_of(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "tls.key"),
            *("-out", "tls.crt", "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
            cwd=folder,
        )
        context = ssl.create_default_context(cafile=folder / "tls.crt")
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        (folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": "test", "cluster": {"server": _SERVER, "certificate-authority": "tls.crt"}}
            ],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (folder / "kc").touch(0o600)
        (folder / "kc").write_text(json.dumps(config))
        self._start("etcd", "--data-dir etcd")
        self._start(
            "kube-apiserver",
            "--etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
            "--endpoint-reconciler-type none --tls-cert-file tls.crt --tls-private-key-file tls.key "
            "--token-auth-file tokens.csv --authorization-mode RBAC --service-account-issuer test "
            "--service-account-key-file tls.key --service-account-signing-key-file tls.key "
            "--service-cluster-ip-range 10.96.0.0/24",
        )
        self._wait_for("/api/v1/namespaces/default")

    def _start(self, name, arguments):
        with (self._folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [program(name), *arguments.split()],
                cwd=self._folder,
                env=self._environment,
                stdout=log,
                stderr=log,
            )
        self._processes[name] = self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)

    def _wait_for(self, path):
        def answers():
            for name, process in self._processes.items():
                assert process.poll() is None, (self._folder / f"{name}.log").read_text()[-4000:]
            with suppress(OSError):
                return self.call("GET", path)

        wait_until(answers, PATIENCE, pause=0.2)
