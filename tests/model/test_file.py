import functools
import http.server
import pickle
import threading

import msgspec
import numpy as np
import pytest
from safetensors.numpy import load, save

from tests.helpers import assert_same_map
from xchm import Model, ModelError
from xchm.model import file


def test_a_saved_model_is_the_same_model(cube, model, expected, tmp_path):
    path = tmp_path / "new folder" / "forêt.safetensors"
    model.save(path)
    loaded = Model.load(path)
    assert (loaded.spec, loaded.identity) == (model.spec, model.identity)
    assert_same_map(cube.chm.predict(path, precision="exact").compute(), expected)
    assert list(path.parent.iterdir()) == [path]


def test_saving_overwrites_only_when_told(model, tmp_path):
    path = tmp_path / "model"
    path.write_text("precious")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.save(path)
    assert path.read_text() == "precious"
    model.save(path, overwrite=True)
    assert Model.load(path).identity == model.identity


def whole(model):
    return model.to_bytes()


def with_spec(model, **changes):
    text = msgspec.json.encode(msgspec.to_builtins(model.spec) | changes)
    header = {"xchm_format": "2", "spec": text.decode()}
    return save(model.weights, header | {"sha256": file.checksum(text, model.weights)})


def with_input(model, **changes):
    return with_spec(model, inputs=[msgspec.to_builtins(model.spec.optical) | changes])


def test_a_new_field_changes_no_stored_identity(model, tmp_path):
    """A file from before a field was added lacks it."""
    fields = msgspec.to_builtins(model.spec)
    del fields["upscale"]
    stored = file.StoredSpec(file.FORMAT_VERSION, msgspec.json.encode(fields))
    (tmp_path / "model").write_bytes(file.encode(stored, model.weights))
    loaded = Model.load(tmp_path / "model")
    assert loaded.spec == model.spec
    assert loaded.identity == file.checksum(stored.text, model.weights) != model.identity


def test_weights_of_another_network_are_refused(model, tmp_path):
    (tmp_path / "model").write_bytes(with_spec(model, architecture="attention"))
    with pytest.raises(ModelError, match="don't fit"):
        Model.load(tmp_path / "model").networks()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda m: b"", "cut short"),
        (lambda m: whole(m)[:-100], "cut short"),
        (lambda m: pickle.dumps(m.weights), "not an xchm"),
        (lambda m: save({"w": np.ones(3)}), "xchm did not write it"),
        (lambda m: whole(m)[:-4] + b"oops", "checksum"),
        (lambda m: whole(m).replace(b'halo\\":3', b'halo\\":1'), "checksum"),
        (lambda m: save(load(whole(m)), {"xchm_format": "3"}), "Upgrade xchm"),
        (lambda m: with_spec(m, halo=-1), "invalid.*halo"),
        (lambda m: with_input(m, channels=["B04"]), "one value for each channel"),
        (lambda m: with_input(m, cloud_mask="scl"), "newer xchm"),
        (lambda m: with_spec(m, upscale=4), "newer xchm"),
        (lambda m: with_spec(m, novelty=1), "unknown field.*Upgrade xchm"),
        (lambda m: with_spec(m, members=3), "don't fit"),
    ],
)
def test_bad_files_are_refused(model, tmp_path, content, message):
    (tmp_path / "model").write_bytes(content(model))
    with pytest.raises(ModelError, match=message):
        Model.load(tmp_path / "model")


def test_an_oversized_file_is_refused(model, tmp_path, monkeypatch):
    model.save(tmp_path / "model")
    monkeypatch.setattr(file, "LARGEST_FILE", 2**20)
    with pytest.raises(ModelError, match="over 1 MiB"):
        Model.load(tmp_path / "model")


def test_a_url_loads_and_its_token_stays_out_of_errors(model, tmp_path):
    model.save(tmp_path / "model")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            assert Model.load(f"{root}/model?token=secret").identity == model.identity
            with pytest.raises(ModelError, match=r"Can't open.*absent") as caught:
                Model.load(f"{root}/absent?token=secret")
        finally:
            server.shutdown()
    assert "secret" not in str(caught.value)
