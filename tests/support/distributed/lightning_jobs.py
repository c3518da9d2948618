"""What the ranks of `test_lightning.py` run."""

import itertools
import os
import warnings
from contextlib import suppress

import lightning
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from support.distributed.launcher import specs_in
from support.distributed.pipelines import Probe, ids

import feedline
from feedline.integrations.lightning import DataModule

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
CASES = {
    "epochs": ("sized", {"max_epochs": 3, "accumulate_grad_batches": 2}),
    "steps": ("sized", {"max_steps": 22, "val_check_interval": 0.5}),
    "unsized": ("unsized", {"max_epochs": 3}),
    "endless": ("endless", {"max_epochs": 3, "limit_train_batches": 6}),
}


class Steps:
    def __init__(self):
        super().__init__()
        self.probe, self.trained, self.validated = Probe(), [], []
        self.pauses = []

    def training_step(self, batch, index):
        self.trained.append([self.current_epoch, index, ids(batch)])
        return self.probe(batch["input_ids"])

    def on_validation_start(self):
        self.validated.append([])
        if self.trained:
            self.pauses.append(self.trained[-1][:2])

    def validation_step(self, batch):
        self.validated[-1] += batch["input_ids"][~batch["is_filler"], 0].tolist()

    def configure_optimizers(self):
        # As a one-cycle schedule would, which makes Lightning ask for the batches early.
        self.estimate = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class Module(Steps, lightning.LightningModule):
    pass


class Saver(lightning.Callback):
    """Saves from every kind of hook, in the first two epochs."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, trainer, module, hook):
        if trainer.current_epoch < 2 and not trainer.sanity_checking:
            trainer.save_checkpoint(self.folder / f"{len(module.trained)}-{hook}.ckpt")

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index in (3, 5) or trainer.is_last_batch:
            self.save(trainer, module, "batch")

    def on_validation_end(self, trainer, module):
        self.save(trainer, module, "validation")

    def on_train_epoch_start(self, trainer, module):
        self.save(trainer, module, "start")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, module, "end")


def fit(folder, case, start=None, callbacks=(), overrides=(), then=None, **changes):
    warnings.filterwarnings("error", ".*not resumable")
    name, limits = CASES[case]
    spec = specs_in(folder)[name]
    trainer = lightning.Trainer(
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        callbacks=list(callbacks),
        default_root_dir=folder,
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        **{**QUIET, **limits, **changes},
    )
    module, data = Module(), DataModule(spec, overrides, val="val", allow_changes=bool(overrides))
    trainer.fit(module, datamodule=data, ckpt_path=start)
    if then:
        then(trainer, module, data)
    noted = {name: getattr(module, name) for name in ("trained", "validated", "pauses")}
    return {**noted, "weights": module.probe.weight.tolist()}


class Alone(lightning.Callback):
    """Has only the first rank make checkpoints, where waiting for the others would hang."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, trainer, name):
        if trainer.is_global_zero:
            torch.save(trainer._checkpoint_connector.dump_checkpoint(), self.folder / name)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 11:
            raise MemoryError

    def on_exception(self, trainer, module, error):
        self.save(trainer, "exception.ckpt")

    def teardown(self, trainer, module, stage):
        self.save(trainer, "teardown.ckpt")


def fit_lanes(folder, start=None, overrides=(), callbacks=(), **limits):
    """With six batches in an update, on any number of ranks."""
    size, module = int(os.environ["WORLD_SIZE"]), Module()
    trainer = lightning.Trainer(
        devices=size,
        strategy="ddp",
        accumulate_grad_batches=6 // size,
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        **{**QUIET, "max_epochs": 2, **limits},
    )
    data = DataModule(specs_in(folder)["lanes"], overrides)
    with suppress(MemoryError):
        trainer.fit(module, datamodule=data, ckpt_path=start and folder / "lanes" / start)
    trained = [batch for _, _, batch in module.trained]
    return {"trained": trained, "weights": module.probe.weight.tolist()}


def two_ranks(folder):
    saver = ModelCheckpoint(folder / "lanes", "{step}", every_n_train_steps=1, save_top_k=-1)
    found = {"lanes": fit_lanes(folder, callbacks=[saver])}
    for limits in ({"max_steps": 2}, {}):
        fit_lanes(folder, callbacks=[Alone(folder / "lanes")], **limits)
    for case in CASES:
        found[case] = {"unbroken": fit(folder, case, callbacks=[Saver(folder / case)])}
        for path in sorted((folder / case).iterdir()):
            found[case][path.stem] = fit(folder, case, path)
    # Lightning's usual checkpoint, of a run that reached its limit and is now made longer.
    for case, limit in (("steps", {"max_steps": 5}), ("epochs", {"max_epochs": 1})):
        saver = ModelCheckpoint(folder / f"short-{case}")
        done = len(fit(folder, case, callbacks=[saver], **limit)["trained"])
        found[case][f"{done}-limit"] = fit(folder, case, saver.best_model_path)

    def save(trainer, module, data):
        trainer.save_checkpoint(folder / "after.ckpt")
        trainer.validate(module, datamodule=data, verbose=False)

    fit(folder, "steps", then=save, max_steps=7)
    found["steps"]["7-after"] = fit(folder, "steps", folder / "after.ckpt")
    start = folder / "epochs" / "4-batch.ckpt"
    found["edited"] = fit(folder, "epochs", start, overrides=["stages.s2.budget=25"], max_epochs=1)
    return found


class Greedy(Module):
    def training_step(self, dataloader_iter):
        batches = [batch for batch, _, _ in itertools.islice(dataloader_iter, 2)]
        self.trained += map(ids, batches)
        return sum(self.probe(batch["input_ids"]) for batch in batches)


def one_process(folder):
    """Ways of using Lightning that take the batches differently."""
    spec, found = specs_in(folder)["sized"], {}
    module, data, tuned = Module(), DataModule(spec), alone(max_epochs=1, default_root_dir=folder)
    found["no trainer"] = list(map(ids, DataModule(spec).train_dataloader()))
    module.lr = 0.1
    Tuner(tuned).lr_find(module, datamodule=data, num_training=30, update_attr=False)
    module.trained.clear()
    tuned.fit(module, datamodule=data)
    found["tuned"] = [batch for _, _, batch in module.trained]

    first, rest, stopped = Greedy(), Greedy(), alone(max_steps=3)
    stopped.fit(first, datamodule=DataModule(spec))
    stopped.save_checkpoint(folder / "greedy.ckpt")
    alone(max_epochs=1).fit(rest, datamodule=DataModule(spec), ckpt_path=folder / "greedy.ckpt")
    found["greedy"] = first.trained + rest.trained
    jobs = (other_package, inside_updates, manual, overfitted, warned)
    return found | {job.__name__: job(folder, spec) for job in jobs}


def alone(package=lightning, **options):
    return package.Trainer(devices=1, enable_checkpointing=False, **QUIET, **options)


class Other(Steps, pytorch_lightning.LightningModule):
    moved = 0

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        self.moved += 1
        return batch


def other_package(folder, spec):
    first, rest, stopped = Other(), Other(), alone(pytorch_lightning, max_steps=5)
    stopped.fit(first, DataModule(spec))
    stopped.save_checkpoint(folder / "other.ckpt")
    resumed = alone(pytorch_lightning, max_epochs=2)
    resumed.fit(rest, datamodule=DataModule(spec), ckpt_path=folder / "other.ckpt")
    return {"trained": first.trained + rest.trained, "moved": first.moved}


class Interrupter(lightning.Callback):
    """Saves after the first few batches and validations of each epoch, and then fails."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, trainer, module, hook):
        if trainer.current_epoch or len(module.trained) in (1, 4, 5):
            trainer.save_checkpoint(self.folder / f"{len(module.trained)}-{hook}.ckpt")

    def on_train_batch_end(self, trainer, module, *others):
        self.save(trainer, module, "batch")

    def on_validation_batch_start(self, trainer, module, *others):
        self.save(trainer, module, "validation")

    def on_before_backward(self, trainer, module, loss):
        if module.trained[-1][:2] == [1, 4]:
            raise MemoryError

    def on_exception(self, trainer, module, error):
        trainer.save_checkpoint(self.folder / f"{len(module.trained) - 1}-exception.ckpt")


def inside_updates(folder, spec):
    def run(start=None, callbacks=()):
        module, data = Module(), DataModule(spec, val="val")
        limits = {"max_epochs": 2, "limit_train_batches": 8, "val_check_interval": 4}
        trainer = alone(accumulate_grad_batches=3, callbacks=list(callbacks), **limits)
        with suppress(MemoryError):
            trainer.fit(module, datamodule=data, ckpt_path=start)
        weights, total = module.probe.weight.tolist(), trainer.fit_loop.total_batch_idx
        return {"trained": module.trained, "end": [weights, total], "pauses": module.pauses}

    run(callbacks=[Interrupter(folder / "inside")])
    return {"unbroken": run()} | {path.stem: run(path) for path in (folder / "inside").iterdir()}


class Manual(Module):
    """Saves inside its third step, before and after the update."""

    def __init__(self, folder=None):
        super().__init__()
        self.automatic_optimization, self.folder = False, folder

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for name, then in (("2", self.optimizers().step), ("3", self.optimizers().zero_grad)):
            if self.folder and len(self.trained) == 3:
                self.trainer.save_checkpoint(self.folder / f"{name}.ckpt")
            then()


def manual(folder, spec):
    found = {}
    for done in (0, 2, 3):
        module, start = Manual(None if done else folder), folder / f"{done}.ckpt" if done else None
        alone(max_steps=5).fit(module, datamodule=DataModule(spec), ckpt_path=start)
        found[done] = module.trained
    return found


def overfitted(folder, spec):
    alone(max_epochs=3, overfit_batches=2).fit(module := Module(), datamodule=DataModule(spec))
    return [batch for _, _, batch in module.trained]


class Renamed(DataModule):
    pass


def warned(folder, spec):
    def codes(**options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            alone(max_steps=6).fit(Module(), **options)
        ours = (each for each in caught if each.category is feedline.FeedlineWarning)
        return [str(each.message).split()[0] for each in ours]

    start, val = folder / "greedy.ckpt", feedline.load(spec, output="val")
    return {
        "bare": codes(train_dataloaders=feedline.load(spec), val_dataloaders=val),
        "renamed": codes(datamodule=Renamed(spec), ckpt_path=start),
        "right": codes(datamodule=DataModule(spec, val="val"), ckpt_path=start),
    }


def three_ranks(folder):
    lanes = {name: fit_lanes(folder, f"{name}.ckpt") for name in ("step=3", "step=5", "teardown")}
    lanes["exception"] = fit_lanes(folder, "exception.ckpt", ["runner.missing_lanes=replay"])
    found = fit(folder, "epochs", folder / "epochs" / "4-batch.ckpt")
    saved = torch.load(folder / "lanes" / "exception.ckpt")["DataModule"]["loader"]
    return {**found, "lanes": lanes, "own": [key for key in saved if key.startswith("lane_")]}
