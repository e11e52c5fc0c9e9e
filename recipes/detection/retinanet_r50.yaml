# RetinaNet on ResNet-50 with torchvision's COCO schedule
extends: detection/fcos_r50
model: {detector: retinanet}
