"""The time from starting Python to one picture's embedding: `safedist.load`, beside torch and timm used by hand."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from _commands import SAFEDIST, compare, run
from PIL import Image

BY_HAND = """
import sys, numpy, timm, torch
from PIL import Image
from safetensors.torch import load_file

backbone = timm.create_model("resnet18.a1_in1k", features_only=True)
model = torch.nn.ModuleDict({"backbone": backbone, "neck": torch.nn.BatchNorm1d(512)}).eval()
weights = load_file(f"{sys.argv[1]}/model.safetensors")
model.load_state_dict({key: weights[key] for key in model.state_dict()})
picture = Image.open(sys.argv[2]).convert("RGB").resize((96, 96), Image.Resampling.BICUBIC)
mean, std = (torch.tensor(backbone.pretrained_cfg[key]) for key in ("mean", "std"))
images = ((torch.tensor(numpy.array(picture)) / 255 - mean) / std).permute(2, 0, 1)[None]
with torch.no_grad():
    print(torch.nn.functional.normalize(model.neck(backbone(images)[-1].mean((2, 3))))[0].tolist())
"""
WITH_SAFEDIST = """
import sys, safedist

print(safedist.load(sys.argv[1], device="cpu")([sys.argv[2]])[0]["embedding"].tolist())
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder, draw = Path(name), np.random.default_rng(0)
        for identity, shot in np.ndindex(8, 4):
            path = folder / f"set/{identity}/{shot}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(draw.integers(0, 255, (128, 64, 3), np.uint8)).save(path)
        settings = ["model.pretrained=false", "data.batch_size=8", "run.max_steps=1", "run.device=cpu"]
        run(*SAFEDIST, "launch", "reid/small", f"data.root={folder}/set", f"run.output_dir={folder}/run", *settings)
        scripts = {"by hand": BY_HAND, "safedist.load": WITH_SAFEDIST}
        commands = {title: [sys.executable, "-c", script, folder / "run", path] for title, script in scripts.items()}
        np.testing.assert_allclose(*map(json.loads, compare(commands, rounds, target=1.2)), atol=1e-4)


if __name__ == "__main__":
    main()
