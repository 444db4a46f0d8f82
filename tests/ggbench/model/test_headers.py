"""Headers from files, from the hub and by name. None of this needs llama.cpp."""

import io
import json
import os
import re
import struct
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggbench.model.header import read_header
from ggbench.model.known import KNOWN_MODELS, KnownModel
from ggbench.model.scenarios import read_bytes
from ggbench.model.shortening import Layers
from ggbench.model.sources import find_model
from ggbench.ops.errors import InputError
from tests.ggbench.model.files import start_of, write


def test_the_header_agrees_with_ggufs_reader_and_needs_no_weight():
    reader = gguf.GGUFReader(path := write("whole.gguf"))
    whole, begun = find_model(str(path)), find_model(str(start_of(path)))
    ours = {name: (t.kind.code, t.size_bytes) for name, t in begun.header.tensors.items()}
    assert ours == {t.name: (t.tensor_type, t.n_bytes) for t in reader.tensors}
    assert (begun.name, begun.whole_file, whole.whole_file) == ("tiny", None, path.absolute())
    assert begun.header.encoded() == path.read_bytes()[: reader.data_offset]
    assert begun.header.file_bytes == path.stat().st_size


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_file_of_a_split_model_gives_all_of_it(small_first_shard):
    write("part.gguf", split_max_tensors=9, small_first_shard=small_first_shard)
    first, *_, last = sorted(Path().glob("part-*"))
    model = find_model(str(last))
    assert model.whole_file == first.absolute()
    assert model.header.encoded() == find_model(str(write("whole.gguf"))).header.encoded()
    last.unlink()
    with pytest.raises(InputError, match=f"{last.name} is no file. A split model needs"):
        find_model(str(first))
    with pytest.raises(InputError, match="does not lead to the others"):
        find_model(str(first.rename("renamed.gguf")))


def with_key(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "is a Git LFS pointer"),
        (struct.pack("<Q", 99) + b'{"__metadata__"', "is a safetensors file"),
        (b"anything else", "is no GGUF file"),
        (b"GGUF\3\0\0\0", "cut short within its header"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "has no tensors"),
        (b"GGUF" + struct.pack("<IQQ", 4, 0, 0), "has version 4"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "is big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0), "tensors, and the limit is 65,536"),
        (with_key(struct.pack("<IQ", 8, 2**62)), "bytes in a text"),
        (with_key(struct.pack("<IQ", 8, 5000)), "cut short"),
        (with_key(struct.pack("<IIQ", 9, 8, 2**25)), "arrays hold over"),
        (with_key(struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9), "nest over 4 deep"),
    ],
)
def test_what_is_wrong_with_a_file_is_said(cli, content, message):
    Path("bad.gguf").write_bytes(content)
    result = cli("model bad.gguf")
    assert (result.code, message in result.message) == (2, True), result.err


def test_a_mutated_header_is_understood_or_refused():
    original = start_of(write("model.gguf")).read_bytes()
    places = st.integers(0, 400) | st.integers(len(original) - 2000, len(original) - 1)
    outcomes = Counter()

    @settings(max_examples=400)
    @given(st.lists(st.tuples(places, st.integers(0, 255)), max_size=3), st.none() | places)
    def attempt(changes, end):
        data = bytearray(original)
        for place, byte in changes:
            data[place] = byte
        try:
            header, _ = read_header(io.BytesIO(data[:end]), "it")
        except InputError:
            outcomes["refused"] += 1
        else:
            outcomes["understood"] += Layers(header).shortened(1).file_bytes > 0
            assert read_bytes(header) <= header.weight_bytes

    attempt()
    assert min(outcomes["understood"], outcomes["refused"]) > 20


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama-2-7b", 6_738_415_616),
        ("llama-3-8b", 8_030_261_248),
        ("llama-3-70b", 70_553_706_496),
        ("llama-3.2-1b", 1_235_814_400),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("gemma-3-4b", 3_880_263_168),
    ],
)
def test_a_known_model_has_its_published_weights(name, published):
    tensors = KNOWN_MODELS[name].header().tensors
    assert sum(each.elements for each in tensors.values()) == published


def test_a_token_reads_its_own_experts_and_the_embedding_only_if_that_is_tied():
    tied, apart, experts = (
        KNOWN_MODELS[name].header() for name in ("llama-3.2-1b", "llama-3-8b", "qwen3-30b-a3b")
    )
    assert read_bytes(tied) == tied.weight_bytes
    assert read_bytes(apart) == apart.weight_bytes - 2 * 4096 * 128256
    unused = 2 * 48 * 120 * 3 * 2048 * 768
    assert read_bytes(experts) == experts.weight_bytes - unused - 2 * 2048 * 151936


def test_without_llama_cpp_one_message_says_how_to_get_it(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    size_mib = write("tiny.gguf").stat().st_size / 2**20
    refused, sized = cli("model tiny.gguf"), cli("model tiny.gguf --dry-run")
    assert (refused.code, refused.message.count("Install llama.cpp")) == (2, 1)
    assert (sized.code, f"file {size_mib:.2f}" in sized.text) == (0, True), sized.out
    assert cli("model tiny.gguf --dry-run --dtype Q8_0").code == 2


@pytest.fixture
def hub():
    """A server that answers as the hub does for one repository. It counts the bytes it sends."""
    data = write("large.gguf", KnownModel("llama", 1, 256, 2, 2, 256, 16384)).read_bytes()
    listed = {"type": "file", "path": "m.gguf", "size": len(data), "oid": "0" * 40}
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = 200, json.dumps({"id": "org/repo", "sha": "0" * 40}).encode()
            if "org/repo" not in self.path:
                status, body = 404, b"{}"
            elif "/tree/" in self.path or "/paths-info/" in self.path:
                body = json.dumps([listed]).encode()
            elif found := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                status, body = 206, data[int(found[1]) : int(found[2]) + 1]
            elif "/resolve/" in self.path:
                body = data
            sent.append(len(body))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", len(data), sent
        server.shutdown()


def test_of_a_file_on_the_hub_only_the_header_is_fetched(hub):
    address, size_bytes, sent = hub
    environment = os.environ | {"HF_ENDPOINT": address, "HF_HOME": "hub", "PATH": ""}
    environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

    def sizes(name):
        command = [sys.executable, "-m", "ggbench", "model", name, "--dry-run", "--json"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    found, absent = sizes("hf://org/repo/m.gguf"), sizes("hf://org/repo/other.gguf")
    assert json.loads(found.stdout)["estimates"][0]["file_bytes"] == size_bytes, found.stderr
    assert sum(sent) < size_bytes / 8
    assert (absent.returncode, "cannot fetch" in absent.stderr) == (2, True)
