"""A case in half precision, and PyTorch's own recipe for it."""

import torch
from torch import nn

from safedist import Mean
from tests.training import plain
from tests.training.cases import Case


class HalfPrecision(Case):
    factor, fused, as_mean = 1.0, False, False

    def build_model(self):
        return super().build_model().float()

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.05 / self.factor, momentum=0.9, fused=self.fused)

    def loss(self, model, batch, step):
        output = model(batch[0].float())
        assert output.dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[self.settings["precision"]]
        errors = self.factor * (output.float() - batch[1].float()).square()
        return Mean(errors.sum(), errors.numel()) if self.as_mean else errors.mean()


def with_grad_scaler(case):
    """PyTorch's own recipe for mixed precision. Returns the weights, and the number of applied updates."""
    model, is_fp16 = case.build_model(), case.settings["precision"] == "fp16"
    optimizer, scaler = case.optimizer(model), torch.amp.GradScaler("cpu", enabled=is_fp16)
    scheduler, epoch = case.scheduler(optimizer), plain.windows(case.dataset(), case.batch_size, case.accumulation)
    for step in range(case.steps):
        batch = torch.utils.data.default_collate([sample for part in epoch[step % len(epoch)] for sample in part])
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16 if is_fp16 else torch.bfloat16):
            loss = case.loss(model, batch, step)
        scale = scaler.get_scale()
        scaler.scale(loss.total / loss.count if case.as_mean else loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), case.settings.get("max_grad_norm", torch.inf))
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() >= scale:
            scheduler.step()
    return model.state_dict(), scheduler.last_epoch


def fit_and_count_updates(case):
    trainer = case.trainer()
    trainer.fit()
    rate = trainer.optimizers["default"].param_groups[0]
    return trainer.model.state_dict(), round(torch.tensor(rate["lr"] / rate["initial_lr"]).log().item() / -0.10536)
