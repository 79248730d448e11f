"""What is in deploy/, against a real Prometheus, nginx and systemd."""

import asyncio
import json
import re
import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
from harness import MIB, free_port, until
from harness.lab import ROOT, SITE, Lab
from harness.parts import PROGRAMS
from harness.skips import require_program
from websockets.asyncio.client import connect

DEPLOY = ROOT / "deploy"
START = "import signal, time, raw_cuda as cuda; cuda.start(); cuda.churn(cuda.pool(), 32, -64)\n"
AWKWARD = 'a"b\\c\n{x}\x1b[2J.ipynb'


def test_prometheus_scrapes_the_ledger_and_every_shipped_query_has_an_answer(standin):
    server = standin.serve(VRAMSCOPE_LOOK_TOKEN="looking")
    leaking, parked = standin.script(START), standin.script(START, probe=False)
    leaking.send("while True: cuda.allocate(4); time.sleep(0.1)")
    standin.cli("park", parked.pid, "--yes")
    kernel = standin.kernel(JPY_SESSION_NAME=AWKWARD, PYTHONPATH=str(PROGRAMS))
    kernel.run(START + "raise MemoryError('cuMemAlloc failed: out of memory')", may_fail=True)
    assert httpx.get(f"{server.url}/metrics", trust_env=False).status_code == 401

    # The shipped files, with shorter times and lower thresholds.
    config = (DEPLOY / "prometheus.yml").read_text().replace("8642", str(server.port)).replace("15s", "1s")
    (standin.folder / "prometheus.yml").write_text("global: {evaluation_interval: 1s}\n" + config)
    rules = re.sub(r"for: \w+", "for: 0s", (DEPLOY / "alerts.yml").read_text())
    for shipped, lower in [("4 * 2^30", "2^20"), ("4 * 3600", "1"), ("< 0.05", "< 0.99"), ("== 1", "== 0")]:
        assert shipped in rules
        rules = rules.replace(shipped, lower)
    (standin.folder / "alerts.yml").write_text(rules)
    (standin.folder / "vramscope-token").write_text("looking\n")
    address = f"127.0.0.1:{free_port()}"
    standin.start(
        ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}", "--log.level=error"]
    )

    client = standin.cleanups.enter_context(httpx.Client(trust_env=False))

    def query(text):
        try:
            answer = client.get(f"http://{address}/api/v1/query", params={"query": text})
        except httpx.ConnectError:
            return []
        return [] if answer.status_code == 503 else answer.json()["data"]["result"]

    rows = until(lambda: query('vramscope_ledger_bytes{name=~".*ipynb"}'))
    assert {row["metric"]["row"]: int(row["value"][1]) // MIB for row in rows} == {
        "in_use": 32,
        "cached": 64,
        "stranded": 0,
        "unclaimed": 0,
        "context": 518,
    }
    assert rows[0]["metric"]["name"] == 'a"b\\c\\n{x}\\u{1b}[2J.ipynb'
    for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"]:
        expression = panel["targets"][0]["expr"].replace("$instance", ".*").replace("$idle", "1")
        until(lambda expression=expression: query(expression), 60, f"the answer for the panel {panel['title']!r}")
    names = set(re.findall(r"alert: (\w+)", rules))
    until(lambda: {one["metric"]["alertname"] for one in query('ALERTS{alertstate="firing"}')} == names)


def test_labels_are_bounded_and_the_rest_still_adds_up(standin):
    for number in range(24):
        (standin.folder / f"job{number}.py").write_text(START + "signal.pause()")
        standin.start(["python", f"job{number}.py"], PYTHONPATH=str(PROGRAMS))
    server = standin.serve()

    def rows():
        return re.findall(r"^vramscope_ledger_bytes(.*) (\d+)$", server.http.get(f"{server.url}/metrics").text, re.M)

    until(lambda: sum(int(value) for _, value in rows()) == 24 * 614 * MIB)
    assert len(rows()) == 21
    assert not any("pid" in labels for labels, _ in rows())


def test_behind_nginx_the_page_the_api_and_the_stream_work_over_tls(standin):
    server, port = standin.serve("--allow-host", "gpu1.example.org"), free_port()
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "gpu1.key", "-out", "gpu1.crt"]
    assert standin.start(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]).wait() == 0
    site = (DEPLOY / "nginx.conf").read_text().replace("/etc/ssl", str(standin.folder))
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}").replace("8642", str(server.port))
    folders = "".join(
        f"{kind}_temp_path {standin.folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    config = standin.folder / "nginx.conf"
    config.write_text(
        f"daemon off; master_process off; user root; pid {standin.folder}/nginx.pid; events {{}} http {{ access_log off; {folders}\n{site} }}"
    )
    standin.start(["nginx", "-p", standin.folder, "-e", "stderr", "-c", config])
    until((standin.folder / "nginx.pid").exists)

    trust, origin = ssl.create_default_context(cafile=standin.folder / "gpu1.crt"), "https://gpu1.example.org"
    with httpx.Client(base_url=f"https://127.0.0.1:{port}/vramscope/", verify=trust, trust_env=False) as client:
        assert "<title>vramscope" in client.get("").text
        headers = {"Authorization": f"Bearer {server.token}"}
        answers = [
            client.post("api/v1/cleanup", json={}, headers=headers | {"Origin": one})
            for one in (origin, "https://example.com")
        ]
        assert [answer.status_code for answer in answers] == [200, 403]
    url = f"wss://127.0.0.1:{port}/vramscope/api/v1/stream?token={server.token}"

    # websockets' threaded client shares a TLS socket between two threads, and sometimes hangs.
    async def first_records():
        async with connect(url, ssl=trust, origin=origin, proxy=None) as stream:
            return [json.loads(await stream.recv())["type"] for _ in range(3)]

    # Playwright may have a loop running in this thread.
    with ThreadPoolExecutor() as pool:
        assert pool.submit(asyncio.run, first_records()).result() == ["hello", "state", "change"]


def test_the_units_are_valid_and_their_commands_run(standin):
    units = [*DEPLOY.glob("*.service"), *DEPLOY.glob("*.timer")]
    for unit in units:
        text = (
            unit.read_text().replace("/opt/vramscope", SITE).replace("/var/lib/vramscope", str(standin.folder / "data"))
        )
        (standin.folder / unit.name).write_text(text.replace("--port 8642", "--port 0"))
    serve, cleanup = (
        re.search("ExecStart=(.*)", (standin.folder / f"{name}.service").read_text())[1].split()
        for name in ("vramscope", "vramscope-cleanup")
    )
    assert "vramscope is at" in standin.start(serve, stdout=subprocess.PIPE).stdout.readline()
    assert standin.start(cleanup).wait() == 0
    require_program("systemd-analyze")
    verify = standin.start(["systemd-analyze", "verify", *(f"./{unit.name}" for unit in units)], stderr=subprocess.PIPE)
    assert ("vramscope" in verify.communicate()[1], verify.returncode) == (False, 0)


def test_three_hosts_under_one_prometheus_tell_who_is_sitting_on_idle_memory(standin):
    targets = []
    for name in ("ada", "busy", "cai"):
        (folder := standin.folder / name).mkdir()
        standin.cleanups.callback((host := Lab(folder)).close)
        host.use_standin()
        (folder / f"{name}.py").write_text(START + ("while True: pass" if name == "busy" else "signal.pause()"))
        host.start(["vramscope", "run", "--", "python", f"{name}.py"], PYTHONPATH=str(PROGRAMS))
        targets.append(f"127.0.0.1:{host.serve(VRAMSCOPE_LOOK_TOKEN='looking').port}")
    config = (DEPLOY / "prometheus.yml").read_text().replace('["127.0.0.1:8642"]', json.dumps(targets))
    (standin.folder / "prometheus.yml").write_text(config.replace("15s", "1s"))
    (standin.folder / "vramscope-token").write_text("looking")
    shutil.copy(DEPLOY / "alerts.yml", standin.folder)
    address = f"127.0.0.1:{free_port()}"
    standin.start(["prometheus", f"--web.listen-address={address}", "--log.level=error"])
    panel = json.loads((DEPLOY / "grafana.json").read_text())["panels"][0]
    client = httpx.Client(trust_env=False, transport=httpx.HTTPTransport(retries=8))

    def answer(target):
        query = target["expr"].replace("$instance", ".*").replace("$idle", "2")
        reply = client.get(f"http://{address}/api/v1/query", params={"query": query})
        rows = reply.json()["data"]["result"] if reply.is_success else []
        return {(row["metric"]["instance"], row["metric"]["name"]): float(row["value"][1]) for row in rows}

    idle = {(targets[0], "ada.py"): 614 * MIB, (targets[2], "cai.py"): 614 * MIB}
    until(lambda: answer(panel["targets"][0]) == idle, 60)
    assert answer(panel["targets"][1]).keys() == idle.keys()
    assert "<title>vramscope" in client.get(f"http://{targets[2]}/").text


def test_the_containers_commands_serve(standin):
    listed = re.search(r"args: \[(.*)\]", (DEPLOY / "daemonset.yaml").read_text())[1].replace('"', "").split(", ")
    here = {"0.0.0.0": "127.0.0.1", "8642": "0", "$(POD_IP)": "10.1.2.3", "/var/lib/vramscope": "data"}
    for words in (listed, json.loads(re.search("CMD (.*)", (DEPLOY / "Containerfile").read_text())[1])):
        server = standin.command(*(here.get(word, word) for word in words))
        url = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
        # The kubelet asks by the pod's address.
        headers = {"Host": "10.1.2.3:8642"} if words is listed else {}
        assert httpx.get(f"{url}/healthz", headers=headers, trust_env=False).is_success
