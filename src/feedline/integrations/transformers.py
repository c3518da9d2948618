"""A Hugging Face Trainer that takes Feedline loaders as its datasets."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from feedline.errors import StateError
from feedline.integrations._shared import (
    Evaluation,
    is_endless,
    is_shared_out,
    rewind,
    steps_left,
    whole_state,
)
from feedline.runner.loader import Loader

try:
    import transformers
    from transformers.trainer_utils import get_last_checkpoint
except ImportError as error:
    raise ImportError('this needs Transformers: pip install "feedline[transformers]"') from error

from feedline.integrations._model_inputs import (
    needs_shift_labels,
    with_shift_labels,
    without_filler_flag,
)

__all__ = ["Trainer"]

_KEY = "feedline"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that also takes loaders as `train_dataset` and `eval_dataset`.

    The spec decides batch sizes and order. Each checkpoint holds the loader's state, which a resume
    loads under `allow_changes`.
    """

    def __init__(self, *args: Any, allow_changes: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._allow_changes = allow_changes
        self._feed: _Feed | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader, folder = self.train_dataset, resume_from_checkpoint
        if not isinstance(loader, Loader):
            return super().train(folder, *args, **kwargs)
        self._check_training(loader)
        if folder is True and (folder := get_last_checkpoint(self.args.output_dir)) is None:
            raise ValueError(f"there is no checkpoint to resume from in {self.args.output_dir}")
        if not folder and self.state.global_step:  # A second run, such as a search's next trial.
            rewind(loader)
        updates = self._restore(loader, Path(folder)) if folder else 0
        # Nothing is replayed either way, but with this set an empty rest of an epoch ends the run.
        self.args.ignore_data_skip = False
        self._feed = feed = _Feed(loader, updates)
        # First, so that it has noted an update before any other callback saves a checkpoint.
        self.callback_handler.callbacks.insert(0, feed)
        try:
            return super().train(folder or None, *args, **kwargs)
        finally:
            self.remove_callback(feed)
            self._feed = None

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """One attempt at the run. Under `auto_find_batch_size` there may be several."""
        if (feed := self._feed) is None:
            return super()._inner_training_loop(*args, **kwargs)
        if feed.updated:
            raise RuntimeError(
                "training ran short of memory after some updates, and auto_find_batch_size would "
                "count them again from the start. It cannot change the spec's batches: make them "
                "smaller, and resume with allow_changes=True."
            )
        feed.shifted = needs_shift_labels(self, feed.loader)
        try:
            with without_filler_flag(self.model):
                return super()._inner_training_loop(*args, **kwargs)
        except BaseException:
            feed.give_back()
            raise

    def get_train_dataloader(self) -> Any:
        # It has no length: the Trainer would cut every epoch to that of the first.
        return self._feed or super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self._feed or super().get_resumed_dataloader(dataloader, num_batches)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if self._feed is None or args.max_steps > 0:
            return super().set_initial_training_values(args, dataloader)
        epochs, args = args.num_train_epochs, copy.copy(args)
        args.max_steps = max(self._feed.updates_until(epochs, args.gradient_accumulation_steps), 1)
        return math.ceil(epochs), *super().set_initial_training_values(args, dataloader)[1:]

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if self._feed is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return [], None
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        if not batches:
            self.control.should_epoch_stop = True
        return batches, items

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        found = self.eval_dataset if eval_dataset is None else eval_dataset
        found = self.eval_dataset[found] if isinstance(found, str) else found
        if isinstance(found, Loader):
            return self._evaluation(found)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._evaluation(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if self.args.batch_eval_metrics:
            raise ValueError("batch_eval_metrics does not work with a Feedline loader; turn it off")
        before = dataloader.loader.stats()["samples"]
        self.gather_function = self._gather
        try:
            with without_filler_flag(self.model):
                output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function = self.accelerator.gather_for_metrics
        mine = torch.tensor(dataloader.loader.stats()["samples"] - before, device=self.args.device)
        copies = self.args.world_size // dataloader.loader.world_size
        return output._replace(num_samples=int(self.accelerator.gather(mine).sum()) // copies)

    def _gather(self, values: Any) -> Any:
        """Gather the rows of all ranks, which may differ in number."""
        from accelerate.utils import recursively_apply

        def gather(rows: torch.Tensor) -> torch.Tensor:
            counts = self.accelerator.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
            padded = rows.new_zeros(max(counts), *rows.shape[1:])
            padded[: len(rows)] = rows
            parts = self.accelerator.gather(padded).chunk(len(counts))
            parts = [part[:count] for part, count in zip(parts, counts, strict=True)]
            return torch.cat(parts[:: self.get_tp_size()])  # Neighbours hold one model's results.

        return recursively_apply(gather, values)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Leave filler out of the predictions and labels."""
        from accelerate.utils import recursively_apply

        filler = inputs.get("is_filler")
        loss, *rows = super().prediction_step(model, inputs, *args, **kwargs)
        if filler is not None and filler.any():
            # A flat batch is one row, with a flag for each of the rows that it joins.
            def real(values: torch.Tensor) -> torch.Tensor:
                flags = filler if len(filler) == len(values) else filler.all().expand(len(values))
                return values[~flags.to(values.device)]

            rows = recursively_apply(real, rows)
            # The loop takes these next, for `include_for_metrics`.
            if (main := getattr(self.model, "main_input_name", "input_ids")) in inputs:
                inputs[main] = recursively_apply(real, inputs[main])
        return loss, *rows

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._with_position(together=True):
            super()._save_checkpoint(*args, **kwargs)

    def _tune_save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._with_position(together=True):
            super()._tune_save_checkpoint(*args, **kwargs)

    def save_state(self) -> None:
        with self._with_position(together=False):  # Programs call it on the first rank alone.
            super().save_state()

    @contextmanager
    def _with_position(self, together: bool) -> Iterator[None]:
        """Have the position in the Trainer's state only while it is saved, so it is never stale."""
        if (feed := self._feed) is None or feed.ended:
            yield
            return
        self.state.stateful_callbacks[_KEY] = feed.gathered() if together else feed.saved()
        try:
            yield
        finally:
            del self.state.stateful_callbacks[_KEY]

    def _restore(self, loader: Loader, folder: Path) -> int:
        """Load a checkpoint's position, and return how many updates came before it."""
        saved = transformers.TrainerState.load_from_json(folder / "trainer_state.json")
        if _KEY not in saved.stateful_callbacks:
            raise StateError(
                f"the checkpoint {folder} has no Feedline state, so its place in the data is "
                "unknown. To start the data again, load only the model from it."
            )
        loader.load_state_dict(saved.stateful_callbacks[_KEY], self._allow_changes)
        return int(saved.global_step)

    def _evaluation(self, loader: Loader) -> Evaluation:
        self._check_share(loader)
        if self._feed is not None and loader is self._feed.loader:
            raise ValueError(
                "evaluating with the training loader would lose its place in the data. Call "
                "feedline.load a second time for eval_dataset."
            )
        return Evaluation(loader, with_shift_labels if needs_shift_labels(self, loader) else None)

    def _check_training(self, loader: Loader) -> None:
        if self.get_sp_size() > 1:
            raise ValueError(
                "DeepSpeed's sequence parallelism (sp_size) does not work with a Feedline loader: "
                "it trades batches between ranks, so they would be repeated, or lost on a resume. "
                "Use context parallelism (cp_size)."
            )
        if self.args.enable_jit_checkpoint and is_shared_out(loader):
            raise ValueError(
                "enable_jit_checkpoint does not work with lanes: each rank would save when its own "
                "signal came, but their lanes must be gathered at one step. Use save_steps."
            )
        self._check_share(loader)

    def _check_share(self, loader: Loader) -> None:
        each = self._train_batch_size * self.args.gradient_accumulation_steps
        size = self.get_total_train_batch_size(self.args) // each
        # As Accelerate deals them: the processes that hold one model are neighbours.
        rank = self.args.process_index // (self.args.world_size // size)
        if size != loader.world_size:
            fault = (
                f"the loader splits its data {loader.world_size} ways, but the Trainer has {size} "
                "data-parallel ranks"
            )
        elif rank != loader.rank:
            fault = (
                f"the loader has the share of rank {loader.rank}, but should have that of {rank}"
            )
        else:
            return
        raise ValueError(
            f"{fault}. Call feedline.load after making the TrainingArguments, and under model "
            f"parallelism give it the data-parallel group: here, rank {rank} of {size}."
        )


class _Feed(transformers.TrainerCallback):  # type: ignore[misc]
    """The training batches, and the loader's state after the last update."""

    def __init__(self, loader: Loader, updates: int) -> None:
        self.loader, self._updates = loader, updates
        self.saved = loader._bookmark()
        self.shifted = self.updated = self.ended = False
        self._drawn = False
        """Whether batches have been handed out since the last update."""
        self._epoch, self._step = loader.epoch, 0
        self._steps: int | None = None

    def __iter__(self) -> Iterator[Any]:
        loader = self.loader
        if not (loader._chosen or is_endless(loader)):  # The last epoch was stopped early.
            loader.set_epoch(loader.epoch + 1)
        self.saved, self._drawn = loader._bookmark(), False
        self._epoch, left = loader.epoch, steps_left(loader)
        self._steps, self._step = (None, 0) if left is None else (len(loader), len(loader) - left)
        for batch in loader:
            self._step, self._drawn = self._step + 1, True
            yield with_shift_labels(batch) if self.shifted else batch

    def gathered(self) -> dict[str, Any]:
        return whole_state(self.loader, self.saved())

    def give_back(self) -> None:
        """Put the loader before the batches that it has handed out for no update."""
        if self._drawn:
            self.loader.load_state_dict(self.saved())
            self._drawn = False

    def updates_until(self, epochs: float, accumulated: int) -> int:
        """Count the updates of a run of so many epochs. Each epoch's last update may be short."""
        loader, total = self.loader, self._updates
        if not loader._chosen:  # Someone has looked at some batches, which nothing was trained on.
            loader.seek(0)
            self.saved = loader._bookmark()
        state, left = loader.state_dict(), steps_left(loader)
        assert left is not None, "the Trainer asks for max_steps where there is no length"
        done = len(loader) - left
        for epoch in range(loader.epoch, math.ceil(epochs)):
            if epoch != loader.epoch:
                loader.set_epoch(epoch)
            wanted = math.ceil(len(loader) * min(epochs - epoch, 1))
            total, done = total + max(math.ceil((wanted - done) / accumulated), 0), 0
        loader.load_state_dict(state)
        return total

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.stateful_callbacks.pop(_KEY, None)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.saved, self._drawn, self.updated = self.loader._bookmark(), False, True

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = self._epoch + (self._step / self._steps if self._steps else 0)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A stop between the batches of one update ends the epoch too, and saves no gradient.
        if not self._drawn:
            self.saved = self.loader._bookmark()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # For a `save_state` after the run, when the ranks are no longer together.
        state.stateful_callbacks[_KEY], self.ended = self.gathered(), True
