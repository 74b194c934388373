import pytest

from tests.support import clips, models


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The working folder, with a clip of 12 frames and a detector that finds one person."""
    monkeypatch.chdir(tmp_path)
    clips.numbered("clip.mp4", 12, size=(128, 64))
    models.one_box("model.onnx")
    return tmp_path
