"""Ways of optimizing, kinds of module and other callbacks, for the guarantee matrix."""

import copy
import random
import threading
import warnings

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
import torchvision
from lightning.pytorch import callbacks as cb
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import lr_scheduler

from tests.callbacks.projects import (
    Augmented,
    Net,
    Points,
    Project,
    Steps,
    Validated,
    X,
    Y,
    shuffled,
    with_validation,
)
from torchstab.callbacks import UseSolution
from torchstab.optim import NAG, SGLD, HeavyBall, ProximalPoint


def optimized(optimizer, scheduler=None, base=Net, **config):
    class Optimized(base):
        def configure_optimizers(self):
            built = optimizer(self.parameters())
            if scheduler is None:
                return built
            return [built], [{"scheduler": scheduler(self, built), **config}]

    return Optimized


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def plateau(module, optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5, threshold=0.02)


def fp16():
    # The scale starts so high that the first steps overflow, and are skipped.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


class Deterministic(Net):
    """A line search calls the closure as often as the data asks, so dropout would part the runs."""

    def __init__(self):
        super().__init__()
        self.net[3] = nn.Identity()


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Linear(2, 6)
        self.critic = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))

    def training_step(self, batch):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn(4, 2))
        critic_loss = F.softplus(self.critic(fake.detach())).mean() + self.real_loss(batch).mean()
        for_critic.zero_grad()
        self.manual_backward(critic_loss)
        for_critic.step()
        self.toggle_optimizer(for_generator)
        for_generator.zero_grad()
        self.manual_backward(F.softplus(-self.critic(fake)).mean())
        for_generator.step()
        self.untoggle_optimizer(for_generator)
        self.log("critic_loss", critic_loss)

    def real_loss(self, batch):
        return F.softplus(-self.critic(batch[0])).squeeze(1)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 0.05) for part in self.children()]
        return optimizers, [lr_scheduler.ExponentialLR(optimizers[1], 0.5)]


class ScoredGan(Gan):
    def per_example_loss(self, batch):
        return self.real_loss(batch)


class WithMetrics(Validated):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.seen = torchmetrics.SumMetric()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        self.seen.update(len(logits))
        self.log("accuracy", self.accuracy, on_epoch=True)
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits}

    def on_train_epoch_end(self):
        self.log("seen", self.seen.compute())


class Teacher(Net):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def loss(self, batch):
        return super().loss(batch) + F.mse_loss(self(batch[0]), self.teacher(batch[0]))

    def on_train_batch_end(self, *args):
        for teacher, student in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            teacher.data.lerp_(student.data, 0.3)


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.calls, self.outputs = 0, []
        self.lock = threading.Lock()

        def keep(layer, inputs, output):
            self.calls += 1
            self.outputs = [output]

        self.net[0].register_forward_hook(keep)
        self.net[4].weight.register_hook(lambda gradient: gradient * (1 + self.calls % 3))
        self.net[4].bias.register_post_accumulate_grad_hook(lambda p: p.grad.neg_() is None or None)

    def loss(self, batch):
        with self.lock:
            return super().loss(batch) + 0.1 * self.outputs[0].square().mean()


def rebuilt(change):
    def build():
        module = Net()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            changed = change(module)
        return changed if isinstance(changed, torch._dynamo.OptimizedModule) else module

    return build


def set_layer(index, layer):
    return rebuilt(lambda module: module.net.__setitem__(index, layer()))


class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 6, batch_first=True)
        self.again = nn.Linear(6, 8)
        self.again.weight = self.net[0].weight

    def forward(self, x):
        state = self.lstm(x.view(-1, 3, 2))[0][:, -1]
        return self.net(state) + self.again(state)[:, :3]


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mixing", torch.eye(6).roll(1, 0).to_sparse(), persistent=False)
        self.offsets = nn.Embedding(2, 6, sparse=True)

    def forward(self, x):
        return self.net((self.mixing @ x.T).T + self.offsets((x[:, 0] > 0).long()))

    def on_train_end(self):
        assert self.trainer.checkpoint_callback is None


class StepsItsScheduler(Net):
    def training_step(self, batch, batch_idx):
        self.lr_schedulers().step()
        return self.loss(batch)


class Centres(Net):
    """Reads the whole training set in a hook, and moves its curriculum on."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, x):
        return self.net(x - self.centre)

    def on_train_epoch_end(self):
        loader = self.trainer.train_dataloader
        loader.dataset.level += 1
        self.centre = torch.cat([x for x, _ in loader]).mean(0)


class Levelled(Points):
    level = 1

    def example(self, row):
        return X[row] * self.level, Y[row]


class Exports(Net):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.net[0])

    def on_train_end(self):
        nn.utils.parametrize.remove_parametrizations(self.net[0], "weight")


class KeepsNotes(Net):
    def __init__(self):
        super().__init__()
        self.notes = []


class TakesNotes(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.notes.append(trainer.callback_metrics["train_loss"])
        module.last_epoch = trainer.current_epoch


class ConfiguredLate(Net):
    def __init__(self):
        L.LightningModule.__init__(self)
        self.net = None

    def configure_model(self):
        self.net = self.net or Net().net


class Unfreezes(Net):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch >= 1)


class ReadsTheTrainer(Net):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def on_train_start(self):
        self.extra = iter(shuffled(Points(range(200, 400))))

    def on_train_batch_start(self, batch, batch_idx):
        self.unlabelled = next(self.extra)[0]
        return -1 if self.current_epoch == 1 and batch_idx == 4 else None

    def training_step(self, batch, batch_idx):
        progress = (1 + self.global_step) / self.trainer.estimated_stepping_batches
        noise = self(self.unlabelled).square().mean() * self.rng.random()
        return None if batch_idx == 5 else self.loss(batch) + progress * noise

    def per_example_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="none")


class LearnsFromValidation(Net):
    scale = 1.0

    def validation_step(self, batch, batch_idx):
        self.scale = float(Net.loss(self, batch))

    def loss(self, batch):
        return self.scale * super().loss(batch)


def last_logged(trainer):
    return trainer.callback_metrics.get("train_loss_epoch", 1.0)


class LearnsFromItsLog(Net):
    def training_step(self, batch, batch_idx):
        return last_logged(self.trainer) * super().training_step(batch, batch_idx)


class Images(Points):
    def example(self, row):
        return X[row : row + 128].reshape(3, 16, 16), Y[row]


class ResNet(Net):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.resnet18(num_classes=3)
        self.net.layer3.requires_grad_(False)
        self.net.layer4.requires_grad_(False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Tokens(Points):
    def example(self, row):
        return {"input_ids": (X[row].abs() * 7).long() % 20, "labels": Y[row]}


class Transformer(Net):
    def __init__(self):
        import transformers

        super().__init__()
        config = transformers.DistilBertConfig(
            vocab_size=20, dim=8, hidden_dim=16, n_layers=1, n_heads=2, num_labels=3
        )
        self.net = transformers.DistilBertForSequenceClassification(config)

    def loss(self, batch):
        return self.net(**batch).loss


class WithBackbone(Net):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(6, 6)

    def forward(self, x):
        return self.net(self.backbone(x))

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), 0.05)


class Draws(L.Callback):
    def draw(self, *args):
        torch.rand(3), np.random.normal(), random.random()

    on_train_epoch_start = on_train_batch_start = on_before_backward = on_train_batch_end = draw
    on_validation_batch_start = on_train_epoch_end = draw


class Shrinks(L.Callback):
    def on_train_batch_end(self, trainer, module, *args):
        module.net[0].weight.data.mul_(0.9 + 0.1 * random.random())


class InitializesAtStart(L.Callback):
    def on_train_start(self, trainer, module):
        nn.init.orthogonal_(module.net[0].weight)


class Standalone(Steps, pytorch_lightning.LightningModule):
    pass


def compiled(target):
    return torch.compile(target, backend="aot_eager")


class Compilable(Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def compiled_module():
    return compiled(Compilable())


def moving_average(decay):
    if not hasattr(cb, "EMAWeightAveraging"):
        pytest.skip("Lightning has it from 2.6")
    return cb.EMAWeightAveraging(decay=decay)


def mirrored(*factories, module=Net, **settings):
    return Project(module, callbacks=lambda: [factory() for factory in factories], **settings)


OPTIMIZATION = {
    "adamw_with_step_scheduler": Project(
        optimized(
            lambda p: torch.optim.AdamW(p, 0.05),
            lambda m, o: lr_scheduler.OneCycleLR(o, 0.1, m.trainer.estimated_stepping_batches),
            interval="step",
        )
    ),
    "epoch_scheduler_that_reads_the_module": Project(
        optimized(
            sgd, lambda m, o: lr_scheduler.LambdaLR(o, lambda _: m.net[0].bias[0].abs().item())
        )
    ),
    "plateau_on_validation": Project(
        optimized(sgd, plateau, Validated, monitor="val_loss"),
        loaders=with_validation,
        trainer={"max_epochs": 6},
    ),
    "plateau_on_training": Project(
        optimized(sgd, plateau, monitor="train_loss_epoch"), trainer={"max_epochs": 6}
    ),
    "accumulation_and_clipping": Project(
        trainer={"accumulate_grad_batches": 4, "gradient_clip_val": 0.1}
    ),
    "max_steps": Project(trainer={"max_steps": 14, "max_epochs": -1}),
    "float64": Project(trainer={"precision": "64-true"}),
    "bf16_mixed": Project(trainer={"precision": "bf16-mixed"}),
    "bf16_true": Project(trainer={"precision": "bf16-true"}),
    "fp16_with_skipped_steps": Project(trainer=fp16),
    "lbfgs": Project(
        optimized(
            lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3, line_search_fn="strong_wolfe"),
            base=Deterministic,
        )
    ),
    "nag": mirrored(UseSolution, module=optimized(lambda p: NAG(p, 0.05))),
    "heavy_ball": Project(optimized(lambda p: HeavyBall(p, 0.05))),
    "sgld": Project(optimized(lambda p: SGLD(p, 0.05, temperature=0.01))),
    "proximal_point": Project(optimized(lambda p: ProximalPoint(p, 0.2, max_iter=3))),
    "manual_with_two_optimizers": Project(ScoredGan),
    "compiled_module": Project(compiled_module, keeps_size=True),
    "compiled_in_place": Project(
        rebuilt(lambda m: m.net.compile(backend="aot_eager")), keeps_size=True
    ),
    "compiled_part": Project(
        rebuilt(lambda m: setattr(m, "net", compiled(m.net))), keeps_size=True
    ),
}

MODULES = {
    "logging_and_torchmetrics": Project(WithMetrics, Augmented, with_validation),
    "validation_inside_epochs": Project(
        Validated, loaders=with_validation, trainer={"val_check_interval": 2}
    ),
    "validation_that_feeds_training": Project(
        LearnsFromValidation, loaders=with_validation, trainer={"val_check_interval": 4}
    ),
    "two_validation_loaders": Project(
        optimized(sgd, plateau, Validated, monitor="val_loss/dataloader_idx_1"),
        loaders=lambda data: (shuffled(data), [with_validation(data)[1] for _ in range(2)]),
    ),
    "helper_that_reads_the_log": Project(LearnsFromItsLog),
    "ema_teacher": Project(Teacher),
    "hooks_locks_and_graph_tensors": Project(Hooked),
    "old_weight_norm": Project(rebuilt(lambda m: nn.utils.weight_norm(m.net[0]))),
    "parametrized": Project(rebuilt(lambda m: nn.utils.parametrizations.spectral_norm(m.net[0]))),
    "lazy_layer": Project(set_layer(0, lambda: nn.LazyLinear(8))),
    "scripted_layer": Project(set_layer(0, lambda: torch.jit.script(nn.Linear(6, 8)))),
    "recurrent_and_tied": Project(Recurrent),
    "sparse": Project(Sparse, callbacks=lambda: [Draws()]),
    "step_that_steps_a_scheduler": Project(
        optimized(sgd, lambda m, o: lr_scheduler.ExponentialLR(o, 0.95), StepsItsScheduler)
    ),
    "hook_that_reads_the_training_set": Project(
        Centres,
        Levelled,
        lambda data: shuffled(data, generator=torch.Generator().manual_seed(1)),
        has_source=False,
    ),
    "parametrization_removed_at_the_end": Project(Exports),
    "configure_model": Project(ConfiguredLate),
    "unfrozen_later": Project(Unfreezes),
    "reads_the_trainer_and_skips": Project(ReadsTheTrainer, keeps_size=True),
    "resnet": Project(ResNet, Images, trainer={"max_epochs": 1}, has_source=False),
    "transformer": Project(Transformer, Tokens),
    "pytorch_lightning": Project(Standalone, package=pytorch_lightning),
}

CALLBACKS = {
    "finetuning": mirrored(lambda: cb.BackboneFinetuning(1), module=WithBackbone),
    "pruning": mirrored(lambda: cb.ModelPruning("l1_unstructured", amount=0.2, verbose=0)),
    "random_pruning": mirrored(lambda: cb.ModelPruning("random_unstructured", amount=0.2)),
    "weight_averaging": mirrored(
        lambda: moving_average(0.8), module=Validated, loaders=with_validation
    ),
    "swa_with_batch_norm": mirrored(lambda: cb.StochasticWeightAveraging(0.05, 1)),
    "accumulation_schedule": mirrored(lambda: cb.GradientAccumulationScheduler({0: 3, 2: 2})),
    "unmirrored_that_draws": mirrored(Draws, module=LearnsFromValidation, loaders=with_validation),
    "unmirrored_before_training": mirrored(InitializesAtStart),
    "unmirrored_that_takes_notes": mirrored(TakesNotes, module=KeepsNotes),
    "users_mirrored": mirrored(Shrinks, options={"mirror": [Shrinks]}),
}
