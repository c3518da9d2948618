"""A DataModule for Lightning."""

from __future__ import annotations

import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from feedline.errors import StateError
from feedline.integrations._lightning_bases import Callback, LightningDataModule
from feedline.integrations._shared import (
    Evaluation,
    is_endless,
    is_shared_out,
    steps_left,
    whole_state,
)
from feedline.runner.loader import Loader, load
from feedline.runner.wrappers import tell
from feedline.spec.read import SpecLike

__all__ = ["DataModule"]

_VERSION = 1


@dataclass(frozen=True)
class _Place:
    """The point after the last batch of the last update, in Lightning's epochs and batches."""

    state: Callable[[], dict[str, Any]]
    epoch: int
    steps: int
    gathered: bool = False
    """Whether the state has the other ranks' lanes too."""


class DataModule(LightningDataModule):
    """Feeds a Lightning Trainer from the outputs of a spec, and resumes with its checkpoints.

    `train`, `val`, `test` and `predict` name outputs; `train` defaults to the spec's own. The open
    loaders are in `loaders`, under those four words.
    """

    def __init__(
        self,
        spec: SpecLike,
        overrides: Sequence[str] = (),
        *,
        train: str | None = None,
        val: str | None = None,
        test: str | None = None,
        predict: str | None = None,
        allow_changes: bool = False,
    ) -> None:
        super().__init__()
        self.loaders: dict[str, Loader] = {}
        self._spec, self._overrides, self._allow_changes = spec, overrides, allow_changes
        self._outputs = {"train": train, "val": val, "test": test, "predict": predict}
        self._evaluations: dict[str, Evaluation] = {}
        self._batches: _Batches | None = None
        self._place: _Place | None = None

    def train_dataloader(self) -> Any:
        loader = self._loader("train")
        if self.trainer is None:
            return loader
        if self.trainer.overfit_batches:
            return Evaluation(loader)
        self._follow()  # Again, since Lightning's tuner runs with callbacks of its own.
        if self._batches is None:
            if self._place is not None:
                loader.load_state_dict(self._place.state(), self._allow_changes)
            self._batches = _Batches(loader, self._place or _Place(loader._bookmark(), 0, 0))
        place = self._batches.trained
        if self.trainer.current_epoch > place.epoch:
            place = _Place(place.state, self.trainer.current_epoch, 0)
        self._batches.go_on(place)
        self._place = place
        return self._batches

    def val_dataloader(self) -> Any:
        return self._evaluation("val")

    def test_dataloader(self) -> Any:
        return self._evaluation("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation("predict")

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer is not None:
            if not self.trainer.global_step:
                self._place = None
            self._close()
            self._follow()

    def teardown(self, stage: str) -> None:
        self._close()

    def state_dict(self) -> dict[str, Any]:
        if (place := self._place) is None:
            return {"version": _VERSION}
        loader = place.state()
        return {"version": _VERSION, "loader": loader, "epoch": place.epoch, "steps": place.steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict.get("version")) != _VERSION:
            raise StateError(
                f"the checkpoint's DataModule state has version {version}, but this Feedline reads "
                f"version {_VERSION}. Upgrade Feedline."
            )
        self._close()
        self._place = None
        if "loader" in state_dict:
            state = dict(state_dict["loader"])
            self._place = _Place(state.copy, state_dict["epoch"], state_dict["steps"])
        if self.trainer is not None:
            # Some strategies ask for the batches before they restore the checkpoint.
            self.trainer.fit_loop._combined_loader = None

    def _follow(self) -> None:
        trainer = self.trainer
        trainer.reload_dataloaders_every_n_epochs = 1  # Epochs may differ in length.
        if not any(isinstance(each, _Progress) for each in trainer.callbacks):
            # First, so that it has noted a batch before any other callback saves a checkpoint.
            trainer.callbacks = [_Progress(), *trainer.callbacks]

    def _loader(self, role: str) -> Loader:
        if role not in self.loaders:
            # Under model parallelism, these are the data-parallel rank and size.
            shares = getattr(self.trainer, "distributed_sampler_kwargs", None)
            shares = shares or {"rank": 0, "num_replicas": 1}
            self.loaders[role] = load(
                self._spec,
                self._overrides,
                output=self._outputs[role],
                rank=shares["rank"],
                world_size=shares["num_replicas"],
            )
        return self.loaders[role]

    def _evaluation(self, role: str) -> Any:
        if self._outputs[role] is None:
            if self.trainer is not None and self.trainer.state.fn == "fit":
                return []
            raise ValueError(f"name the output to use, as in DataModule(spec, {role}=NAME)")
        if role not in self._evaluations:
            self._evaluations[role] = Evaluation(self._loader(role))
        return self._evaluations[role]

    def _gather(self) -> None:
        """Add the other ranks' lanes to the place, if all ranks are here."""
        place, loader = self._place, self.loaders.get("train")
        if place is None or place.gathered or loader is None or not is_shared_out(loader):
            return
        # After an exception the others may be gone, and a signal finds each at a step of its own.
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if self.trainer.interrupted or any(name.endswith(".signal_connector") for name in callers):
            return
        self._place = replace(place, state=whole_state(loader, place.state()).copy, gathered=True)

    def _close(self) -> None:
        if (place := self._place) is not None:
            self._place = replace(place, state=place.state().copy)
        for loader in self.loaders.values():
            loader.close()
        self.loaders, self._evaluations, self._batches = {}, {}, None


class _Batches:
    """The rest of an epoch. Lightning fetches ahead and discards iterators, which loses nothing."""

    def __init__(self, loader: Loader, place: _Place) -> None:
        self.ahead: deque[tuple[Any, Callable[[], dict[str, Any]]]] = deque()
        """The batches handed out but not yet trained on, each with the state after it."""
        self._loader, self._epoch = loader, loader.epoch
        self._source: Iterator[Any] = iter(loader)
        self._length: int | None = None
        self.trained = place
        """After the last batch that was trained on, whose gradient may still await an update."""
        self.updates: int | None = None
        """During a step, how many updates there were before it."""

    def go_on(self, place: _Place) -> None:
        loader, self.trained, self.updates = self._loader, place, None
        if place.epoch > self._epoch and not is_endless(loader):
            if loader.epoch == self._epoch and steps_left(loader) == 0:
                # Lightning stops at the length; the loader counts an epoch's drops at its end.
                next(self._source, None)
            loader.set_epoch(place.epoch)
            self.ahead.clear()
            self._source, self._epoch = iter(loader), place.epoch
        left = steps_left(loader)
        self._length = None if left is None else place.steps + len(self.ahead) + left

    def after_step(self, trainer: Any) -> tuple[_Place, int]:
        """Return the place after the step in progress, and how many batches that has taken."""
        # A step may take any number of batches from `dataloader_iter`.
        used = max(len(self.ahead) - len(getattr(trainer.fit_loop._data_fetcher, "batches", ())), 0)
        state = self.ahead[used - 1][1] if used else self.trained.state
        epoch, steps = self.trained.epoch, self.trained.steps + 1
        if trainer.is_last_batch or steps == trainer.num_training_batches:
            epoch, steps = epoch + 1, 0
        return _Place(state, epoch, steps), used

    def __iter__(self) -> Iterator[Any]:
        yield from [batch for batch, _ in self.ahead]
        for batch in self._source:
            self.ahead.append((batch, self._loader._bookmark()))
            yield batch

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this output has no length")
        return self._length

    # The DataModule saves the position. These tell Lightning that it need not warn.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _Progress(Callback):
    """Keeps the DataModule's place and Lightning's counters together."""

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if isinstance(data := trainer.datamodule, DataModule) and data._batches is not None:
            data._batches.updates = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        data = trainer.datamodule
        if not isinstance(data, DataModule) or (batches := data._batches) is None:
            return
        batches.trained, used = batches.after_step(trainer)
        batches.updates = None
        for _ in range(used):
            batches.ahead.popleft()
        # A checkpoint has no gradients, so a resume must train on all of an update's batches.
        if not (batches.trained.steps and trainer.fit_loop.epoch_loop._should_accumulate()):
            data._place = batches.trained

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if not isinstance(data := trainer.datamodule, DataModule) or data._batches is None:
            return
        before = data._place
        if data._batches.updates not in (None, trainer.global_step):  # In a step, after its update.
            data._place, _ = data._batches.after_step(trainer)
        data._gather()  # Not in `state_dict`, which a program may call on one rank.
        if data._place is not before:
            checkpoint[type(data).__qualname__] = data.state_dict()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if isinstance(data := trainer.datamodule, DataModule):
            data._gather()  # For a save in the teardown or later, which must not wait for others.

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning's own counters depend on which hook saved them, and may skip an epoch."""
        data = trainer.datamodule
        if not isinstance(data, DataModule) or "loops" not in checkpoint:
            return
        if checkpoint["global_step"] and (name := type(data).__qualname__) not in checkpoint:
            message = f"the checkpoint has no state of a {name}, so the data starts again"
            help = "Lightning finds that state by the name of the class."
            tell("no-state", message, help, data._loader("train")._graph.blueprint.ignored)
        if (place := data._place) is None:
            return
        # Lightning updates at multiples of its count, which may be another on other ranks.
        steps = place.steps + -place.steps % trainer.accumulate_grad_batches
        place = data._place = replace(place, steps=steps)
        loop, begun = checkpoint["loops"]["fit_loop"], place.epoch + bool(place.steps)
        epochs = {
            "ready": begun,
            "started": begun,
            "processed": place.epoch,
            "completed": place.epoch,
        }
        # Batches that Lightning had begun since the last update.
        batches, done = loop["epoch_loop.batch_progress"], loop["epoch_progress"]["total"]
        again = batches["current"]["ready"] - place.steps
        if not steps and (done["started"] <= place.epoch or batches["is_last_batch"]):
            again = 0
        loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
        batches["is_last_batch"] = False
        if again or not place.steps or batches["current"]["processed"] < place.steps:
            batches["current"] = dict.fromkeys(epochs, place.steps)
            batches["total"] = dict.fromkeys(epochs, batches["total"]["ready"] - again)
        if again:  # Nor is a validation that came after them taken up again.
            for counts in loop["epoch_loop.val_loop.batch_progress"].values():
                if isinstance(counts, dict):
                    counts.update(dict.fromkeys(epochs, 0))
