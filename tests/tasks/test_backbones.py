import pytest
import timm

from safedist import SafedistError
from safedist.tasks._backbones import create_backbone


@pytest.mark.parametrize(("name", "nearest"), [("resnett18", "resnet18"), ("resnet18.a1_in1kk", "resnet18.a1_in1k")])
def test_misspelt_backbone_gets_the_nearest_name(name, nearest):
    with pytest.raises(SafedistError, match=rf"model\.backbone.*{name}.*Did you mean '{nearest}'"):
        create_backbone(name, pretrained=False)


def test_backbone_without_published_weights_is_named():
    name = next(name for name in timm.list_models("*resnet*") if not timm.is_model_pretrained(name))
    with pytest.raises(SafedistError, match=rf"{name}.*model\.pretrained=false"):
        create_backbone(name, pretrained=True)


def test_failed_download_names_the_cure(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(SafedistError, match=r"(?s)no route.*model\.pretrained=false"):
        create_backbone("resnet18", pretrained=True)
