"""A user's backbone and transform, which suit every task."""

from torch import nn

OWN_PARTS = [
    "model.backbone={_target_: tests.tasks.own_parts.Stages}",
    "data.transform=[{_target_: torchvision.transforms.v2.RandomVerticalFlip}, "
    "{_target_: torchvision.transforms.v2.ColorJitter, hue: 0.1}]",
]


class Stages(nn.Module):
    """Maps at the strides 4, 8 and 16, which `finish` may spoil."""

    def __init__(self, finish=list):
        super().__init__()
        self.finish = finish
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.Tanh())
            for inputs, outputs, stride in ((3, 6, 4), (6, 8, 2), (8, 12, 2))
        )

    def forward(self, images):
        return self.finish([images := stage(images) for stage in self.stages])
