"""Popular libraries' models and losses, unmodified. NAME has its dropout and noise off, and NAME_as_shipped on."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

PROGRAMS = {}
# The tolerance where a library casts a float64 model's values to float32.
FLOAT32_INSIDE = 1e-5


class Program:
    """One user's program. A subclass is registered under its name, unless that starts with a capital."""

    batch_size, rate, dtype, tolerance = 5, 0.01, torch.float64, 1e-9
    is_random = False
    collate = staticmethod(default_collate)

    def __init_subclass__(cls):
        if cls.__name__[0].islower():
            PROGRAMS[cls.__name__] = lambda: cls(shipped=False)
            if cls.is_random:
                PROGRAMS[f"{cls.__name__}_as_shipped"] = lambda: cls(shipped=True)

    def __init__(self, shipped):
        self.shipped = shipped

    def off(self, *names):
        """Arguments that turn these rates to zero, unless the program runs as shipped."""
        return {} if self.shipped else dict.fromkeys(names, 0.0)

    def model(self):
        raise NotImplementedError

    def sample(self, index):
        raise NotImplementedError

    def loss(self, model, batch):
        return model(**batch).loss

    def loader(self, samples):
        return DataLoader(samples, batch_size=self.batch_size, collate_fn=self.collate)


def between(low, high):
    return int(torch.randint(low, high + 1, ()))


def padded(samples):
    return {
        key: pad_sequence([sample[key] for sample in samples], True, -100 if key == "labels" else 0)
        for key in samples[0]
    }


def text():
    tokens = torch.randint(3, 60, (between(6, 16),))
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def label_map(size, classes, ignored=255):
    """Blocks of classes, and a band of ignored pixels whose width varies."""
    labels = torch.randint(classes, (4, 4)).repeat_interleave(size // 4, 0).repeat_interleave(size // 4, 1)
    if ignored is not None:
        labels[: between(0, size // 4)] = ignored
    return labels


def boxes():
    """One to four, as centre and size in shares of the picture."""
    count = between(1, 4)
    return torch.cat([0.3 + 0.4 * torch.rand(count, 2), 0.2 + 0.35 * torch.rand(count, 2)], 1)


def small_resnet(classes=0):
    import timm

    return timm.create_model("test_resnet", num_classes=classes)


# transformers

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


class llama_causal_lm(Program):
    collate, tolerance = staticmethod(padded), FLOAT32_INSIDE

    def model(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        return LlamaForCausalLM(LlamaConfig(vocab_size=64, pad_token_id=0, **TINY))

    def sample(self, index):
        sample = text()
        return sample | {"labels": sample["input_ids"]}


class mixtral_router_loss(llama_causal_lm):
    dtype, tolerance = torch.float32, 1e-3  # its experts' grouped_mm has no float64

    def model(self):
        from transformers import MixtralConfig, MixtralForCausalLM

        return MixtralForCausalLM(
            MixtralConfig(vocab_size=64, num_key_value_heads=2, num_local_experts=4, output_router_logits=True, **TINY)
        )


class clip_contrastive(Program):
    collate, batch_size = staticmethod(padded), 7

    def model(self):
        from transformers import CLIPConfig, CLIPModel

        return CLIPModel(
            CLIPConfig(
                text_config=dict(vocab_size=64, bos_token_id=62, eos_token_id=63, **TINY),
                vision_config=dict(image_size=32, patch_size=8, **TINY),
                projection_dim=16,
            )
        )

    def sample(self, index):
        sample = text()
        sample["input_ids"][-1] = 63
        return sample | {"pixel_values": torch.randn(3, 32, 32)}

    def loss(self, model, batch):
        return model(**batch, return_loss=True).loss


class detr(Program):
    is_random, rate = True, 1e-4

    def model(self):
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

        backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
        sizes = {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
        }
        return DetrForObjectDetection(
            DetrConfig(
                backbone_config=backbone, d_model=32, num_queries=10, num_labels=3, **sizes, **self.off("dropout")
            )
        )

    def sample(self, index):
        found = boxes()
        return torch.randn(3, 48, 48), {"boxes": found, "class_labels": torch.randint(3, (len(found),))}

    @staticmethod
    def collate(samples):
        pictures, labels = zip(*samples, strict=True)
        return {"pixel_values": torch.stack(pictures), "labels": list(labels)}


class segformer(Program):
    is_random = True

    def model(self):
        from transformers import SegformerConfig, SegformerForSemanticSegmentation

        return SegformerForSemanticSegmentation(
            SegformerConfig(
                depths=[1] * 4,
                hidden_sizes=[8, 8, 16, 16],
                num_attention_heads=[1, 1, 2, 2],
                decoder_hidden_size=16,
                num_labels=5,
                **self.off("classifier_dropout_prob", "drop_path_rate"),
            )
        )

    def sample(self, index):
        return {"pixel_values": torch.randn(3, 64, 64), "labels": label_map(64, 5)}


# timm


class timm_vit_drop_path(Program):
    is_random = True

    def model(self):
        from timm.models import VisionTransformer

        return VisionTransformer(
            32, 8, num_classes=5, embed_dim=32, depth=3, num_heads=4, drop_path_rate=0.1 * self.shipped
        )

    def sample(self, index):
        return torch.randn(3, 32, 32), between(0, 4)

    def loss(self, model, batch):
        from timm.loss import LabelSmoothingCrossEntropy

        return LabelSmoothingCrossEntropy()(model(batch[0]), batch[1])


class timm_mixup(timm_vit_drop_path):
    batch_size = 8  # Mixup takes only even batches

    def model(self):
        return small_resnet(5)

    def loss(self, model, batch):
        from timm.data import Mixup
        from timm.loss import SoftTargetCrossEntropy

        if not self.shipped:
            np.random.seed(4)
        pictures, targets = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=5)(*batch)
        return SoftTargetCrossEntropy()(model(pictures), targets)


# torchvision


class Detector(Program):
    rate = 1e-3

    def size(self):
        """Upright and wide pictures, as in COCO and VOC."""
        return [(96, 128), (96, 128), (128, 96), (96, 96)][between(0, 3)]

    def backbone(self):
        from torchvision.ops import Conv2dNormActivation

        layers = nn.Sequential(
            *(Conv2dNormActivation(a, b, stride=2) for a, b in itertools.pairwise((3, 8, 8, 16, 16)))
        )
        layers.out_channels = 16
        return layers

    def anchors(self):
        from torchvision.models.detection.anchor_utils import AnchorGenerator

        return AnchorGenerator(((24, 40, 64),), ((0.5, 1.0, 2.0),))

    def sample(self, index):
        from torchvision.ops import box_convert

        height, width = self.size()
        corners = box_convert(boxes(), "cxcywh", "xyxy") * torch.tensor([width, height] * 2)
        return torch.rand(3, height, width), {"boxes": corners, "labels": torch.randint(1, 4, (len(corners),))}

    @staticmethod
    def collate(samples):
        return tuple(zip(*samples, strict=True))

    def loss(self, model, batch):
        return model(list(batch[0]), list(batch[1]))


class retinanet(Detector):
    def model(self):
        from torchvision.models.detection import RetinaNet

        return RetinaNet(self.backbone(), 4, min_size=96, max_size=128, anchor_generator=self.anchors())


class fcos(Detector):
    def model(self):
        from torchvision.models.detection import FCOS
        from torchvision.models.detection.anchor_utils import AnchorGenerator

        backbone = nn.Sequential(self.backbone(), nn.Conv2d(16, 32, 1))
        backbone.out_channels = 32
        return FCOS(backbone, 4, min_size=96, max_size=128, anchor_generator=AnchorGenerator(((16,),), ((1.0,),)))


class faster_rcnn(Detector):
    def model(self):
        from torchvision.models.detection import FasterRCNN
        from torchvision.ops import MultiScaleRoIAlign

        parts = {"rpn_anchor_generator": self.anchors(), "box_roi_pool": MultiScaleRoIAlign(["0"], 3, 2)}
        return FasterRCNN(self.backbone(), 4, min_size=96, max_size=128, box_batch_size_per_image=16, **parts)

    def loss(self, model, batch):
        # It samples anchors and proposals.
        torch.manual_seed(4)
        return super().loss(model, batch)


# More of transformers


class t5(llama_causal_lm):
    def model(self):
        from transformers import T5Config, T5ForConditionalGeneration

        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
        return T5ForConditionalGeneration(T5Config(vocab_size=64, dropout_rate=0.0, decoder_start_token_id=0, **sizes))


class bert_masked_lm(llama_causal_lm):
    def model(self):
        from transformers import BertConfig, BertForMaskedLM

        off = self.off("hidden_dropout_prob", "attention_probs_dropout_prob")
        return BertForMaskedLM(BertConfig(vocab_size=64, **TINY, **off))


class siglip(clip_contrastive):
    def model(self):
        from transformers import SiglipConfig, SiglipModel

        text_config, vision_config = {"vocab_size": 64, **TINY}, {"image_size": 32, "patch_size": 8, **TINY}
        return SiglipModel(SiglipConfig(text_config=text_config, vision_config=vision_config))


class yolos(detr):
    is_random = False

    def model(self):
        from transformers import YolosConfig, YolosForObjectDetection

        sizes = {"image_size": [48, 48], "patch_size": 8, "num_detection_tokens": 10, "num_labels": 3}
        return YolosForObjectDetection(YolosConfig(**sizes, **TINY))


class rt_detr(detr):
    is_random, tolerance = False, FLOAT32_INSIDE

    def model(self):
        from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

        backbone = RTDetrResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4])
        widths = dict.fromkeys(("encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim"), 32)
        channels = {"encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3}
        sizes = {"decoder_layers": 2, "num_queries": 10, "num_labels": 3, "num_denoising": 8}
        return RTDetrForObjectDetection(RTDetrConfig(backbone_config=backbone, **widths, **channels, **sizes))

    def sample(self, index):
        return torch.randn(3, 64, 64), super().sample(index)[1]

    def loss(self, model, batch):
        # It adds noise to the true boxes.
        torch.manual_seed(4)
        return super().loss(model, batch)


class wav2vec2_ctc(Program):
    collate, tolerance, rate = staticmethod(padded), FLOAT32_INSIDE, 1e-4

    def model(self):
        from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

        off = self.off("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop")
        convolutions = {"conv_dim": [8, 8], "conv_stride": [4, 4], "conv_kernel": [8, 8], "num_conv_pos_embeddings": 8}
        return Wav2Vec2ForCTC(Wav2Vec2Config(vocab_size=16, mask_time_prob=0.0, **convolutions, **TINY, **off))

    def sample(self, index):
        return {"input_values": torch.randn(between(400, 600)), "labels": torch.randint(1, 16, (between(2, 5),))}
