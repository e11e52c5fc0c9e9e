"""The fusion loss: structure, edges, and intensity that favours the objects."""

import torch
from torch import Tensor
from torch.nn import functional as F

from safedist.tasks.detection.targets import Targets, padded

_WINDOW, _SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2


def ssim(fused: Tensor, sources: Tensor) -> Tensor:
    """Each image's structural similarity (Wang et al. 2004) to its two sources, averaged. Values run from 0 to 1."""
    images = torch.cat([fused, sources], dim=1)
    means, squares, products = _blur(torch.cat([images, images.square(), fused * sources], dim=1)).split([3, 3, 2], 1)
    variances = squares - means.square()
    shared_mean = means[:, :1] * means[:, 1:]
    luminance = (2 * shared_mean + _C1) / (means[:, :1].square() + means[:, 1:].square() + _C1)
    structure = (2 * (products - shared_mean) + _C2) / (variances[:, :1] + variances[:, 1:] + _C2)
    return (luminance * structure).mean(dim=(1, 2, 3))


def _blur(maps: Tensor) -> Tensor:
    # Rows and then columns. torchmetrics' SSIM has one square window, and took longer than the rest of a step.
    offsets = torch.arange(_WINDOW, dtype=maps.dtype, device=maps.device) - _WINDOW // 2
    window = (-offsets.square() / (2 * _SIGMA**2)).softmax(dim=0).repeat(maps.shape[1], 1, 1, 1)
    maps = F.pad(maps, [_WINDOW // 2] * 4, mode="reflect").contiguous(memory_format=torch.channels_last)
    rows = F.conv2d(maps, window, groups=maps.shape[1])
    return F.conv2d(rows, window.transpose(2, 3), groups=maps.shape[1]).contiguous()


def _laplacian(images: Tensor) -> Tensor:
    neighbours = images[..., :-2, 1:-1] + images[..., 2:, 1:-1] + images[..., 1:-1, :-2] + images[..., 1:-1, 2:]
    return neighbours - 4 * images[..., 1:-1, 1:-1]


def _inside(boxes: Tensor, height: int, width: int) -> Tensor:
    """Which pixels of each image have their centre in a box. Padding has no area, and so holds none."""
    rows, columns = (torch.arange(side, device=boxes.device) + 0.5 for side in (height, width))
    left, top, right, bottom = boxes[..., None].unbind(2)
    return ((top <= rows) & (rows < bottom)).float().mT @ ((left <= columns) & (columns < right)).float() > 0


def fusion_losses(fused: Tensor, sources: Tensor, targets: Targets, box_weight: float) -> dict[str, Tensor]:
    """Means over canvases of one size, and so over images. `sources` holds visible luminance and infrared."""
    # Variances are differences of nearly equal numbers, which half precision would turn into noise.
    with torch.autocast(fused.device.type, enabled=False):
        visible_edges, infrared_edges = _laplacian(sources).split(1, dim=1)
        edges = torch.where(visible_edges.abs() >= infrared_edges.abs(), visible_edges, infrared_edges)
        inside = _inside(padded(targets)["boxes"], *fused.shape[-2:])[:, None]
        # An object should be as bright as either camera shows it; the background is a blend.
        on_objects = box_weight * (fused - sources.amax(dim=1, keepdim=True)).abs()
        elsewhere = (fused - sources.mean(dim=1, keepdim=True)).abs()
        return {
            "ssim": 1 - ssim(fused, sources).mean(),
            "laplacian": (_laplacian(fused) - edges).abs().mean(),
            "intensity": torch.where(inside, on_objects, elsewhere).mean(),
        }
