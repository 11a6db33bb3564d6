"""Models by their names on the hub, against a cache that is built here and a mock of the hub."""

import contextlib
import hashlib
import http.server
import threading

import jax
import pytest
import transformers
from huggingface_hub import constants

import pdlm
from pdlm.encoders._encoder import open_network
from pdlm.errors import UserError
from tests.encoders.test_published import SENTENCES, write_model
from tests.language.tiny_models import save_tiny

COMMIT = "0" * 40


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return tmp_path / "cache"


@pytest.fixture
def snapshot(cache):
    """The folder of `someone/tiny` in the cache. It is cased, and its weights are in shards."""
    model = cache / "models--someone--tiny"
    for folder in (model / "refs", model / "snapshots" / COMMIT):
        folder.mkdir(parents=True)
    (model / "refs/main").write_text(COMMIT)
    return write_model(model / "snapshots" / COMMIT, "bert", max_shard_size="8KB")


def contents(source):
    """Returns a model's weights, and the pieces that it gives a sentence."""
    network = open_network(source)
    weights = [x.tolist() for x in jax.tree.leaves(network.params)]
    return weights, network.to_units(SENTENCES[0])


def test_a_cached_model_opens_offline(snapshot):
    expected = contents(snapshot)
    assert contents("someone/tiny") == expected
    # A cache may have only `tokenizer.json`. The model then stays cased.
    transformers.AutoTokenizer.from_pretrained(snapshot).save_pretrained(snapshot)
    (snapshot / "tokenizer_config.json").unlink()
    assert contents("someone/tiny") == expected


def test_what_the_cache_lacks_is_named_offline(snapshot):
    with pytest.raises(UserError, match=r"someone/other .* cache .*HF_HUB_OFFLINE"):
        contents("someone/other")
    (snapshot / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match=r"cache has no model\.safetensors .*HF_HUB_OFFLINE"):
        contents("someone/tiny")


@contextlib.contextmanager
def mock_hub(monkeypatch, files, status, code):
    """Serves `files` by name, and answers all else with a status and the hub's error code.

    With no status it hangs up. It yields the paths that it is asked for.
    """
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            if status is None:
                return
            content = files.get(self.path.rpartition("/")[2], b"")
            self.send_response(200 if content else status)
            if content:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", hashlib.sha256(content).hexdigest())
            elif code:
                self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield asked
        finally:
            server.shutdown()


# A mirror of the hub sends no error code.
@pytest.mark.parametrize("code", ["EntryNotFound", None])
def test_a_fetched_model_opens_offline_afterwards(snapshot, monkeypatch, code):
    files = {path.name: path.read_bytes() for path in snapshot.iterdir()}
    expected = contents(snapshot)
    with mock_hub(monkeypatch, files, 404, code):
        assert contents("someone/served") == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert contents("someone/served") == expected


@pytest.mark.parametrize("status", [None, 503])
def test_a_cached_model_loads_when_the_hub_is_out_of_reach(cache, monkeypatch, status):
    model = cache / "models--someone--causal"
    folder = save_tiny(model / "snapshots" / COMMIT, "gpt2")
    (model / "refs").mkdir()
    (model / "refs/main").write_text(COMMIT)
    with mock_hub(monkeypatch, {}, status, None) as asked:
        found = pdlm.load(model="someone/causal")
    assert len(asked) == 1
    assert (found.embeddings == pdlm.load(model=folder).embeddings).all()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "RepoNotFound", "hub has no model of that name"),
        (404, "RepoNotFound", "hub has no model of that name"),
        (404, None, "hub has no model of that name"),
        (401, "GatedRepo", "gated model"),
    ],
)
def test_a_name_that_the_hub_refuses_is_explained(monkeypatch, status, code, message):
    with mock_hub(monkeypatch, {}, status, code), pytest.raises(UserError, match=message):
        contents("someone/none")
