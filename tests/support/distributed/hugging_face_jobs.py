"""What the ranks of `test_hugging_face.py` run."""

import itertools

import accelerate
import torch
import transformers
from accelerate import Accelerator
from support.distributed.launcher import specs_in
from support.distributed.pipelines import Probe, Wrapped, ids
from transformers import LlamaConfig, LlamaForCausalLM

import feedline
from feedline.integrations import Gathered
from feedline.integrations.transformers import Trainer

CASES = {
    "steps": ("sized", {"num_train_epochs": 3, "save_steps": 1, "gradient_accumulation_steps": 2}),
    "epochs": ("sized", {"num_train_epochs": 2.5, "save_strategy": "epoch"}),
    "unsized": ("unsized", {"max_steps": 20, "save_steps": 4, "ignore_data_skip": True}),
    "endless": ("endless", {"max_steps": 9, "save_steps": 4, "gradient_accumulation_steps": 2}),
}


def step(accelerator, model, optimizer, batch):
    with accelerator.accumulate(model):
        accelerator.backward(model(batch["input_ids"]))
        optimizer.step()
        optimizer.zero_grad()


def accelerated(folder, start=None):
    accelerator, model = Accelerator(gradient_accumulation_steps=2), Probe()
    loader, trained = feedline.load(specs_in(folder)["sized"]), []
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), loader
    )
    accelerator.register_for_checkpointing(loader)
    if start:
        accelerator.load_state(start)

    def save(name):
        if not start and accelerator.sync_gradients:
            accelerator.save_state(folder / "accelerate" / f"{len(trained)}-{name}")

    for _ in range(loader.epoch, 3):
        for batch in loader:
            trained.append(ids(batch))
            step(accelerator, model, optimizer, batch)
            if len(trained) in (4, 10, 16):
                save("step")
        save("end")
    accelerator.wait_for_everyone()
    return {"trained": trained, "weights": model.module.weight.tolist()}


def wrapped_twice(folder, dispatch):
    wrapper = Wrapped(feedline.load(specs_in(folder)["sized"]))
    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    prepared = Accelerator(dataloader_config=config).prepare(
        torch.utils.data.DataLoader(wrapper, batch_size=1)
    )
    # When batches are dispatched, the other ranks would only wait for the first.
    return None if dispatch and wrapper.loader.rank else refusal(lambda: list(prepared))


def refusal(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


class Model(Probe):
    def __init__(self):
        super().__init__()
        self.trained = []

    def forward(self, input_ids, labels, **others):
        if self.training:
            self.trained.append(input_ids.tolist())
        return {"loss": super().forward(input_ids), "logits": input_ids[:, :1]}


def arguments(folder, **options):
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
    rate = {"learning_rate": 0.1, "optim": "sgd"}
    return transformers.TrainingArguments(folder, use_cpu=True, **{**quiet, **rate, **options})


def loaded(folder, name, output, overrides=(), **share):
    spec = specs_in(folder)[name]
    spec["stages"]["out"] = {"type": "collate", "input": output, "labels": "copy"}
    spec["runner"]["outputs"] = {"out": {"uneven": "pad"}} if output == "val" else {}
    return feedline.load(spec, overrides, output="out", **share)


def train(folder, case, start=None, overrides=(), allow_changes=False, **changes):
    name, options = CASES[case]
    saving = {"save_strategy": "no"} if start else {}
    args = arguments(folder / case, eval_strategy="epoch", **{**options, **saving, **changes})
    model, evaluated = Model(), []
    loader = loaded(folder, name, "s2", overrides)
    trainer = Trainer(
        model,
        args,
        train_dataset=loader,
        eval_dataset=loaded(folder, name, "val"),
        compute_metrics=lambda found: evaluated.append(found.predictions[:, 0].tolist()) or {},
        allow_changes=allow_changes,
    )
    trainer.train(resume_from_checkpoint=start if start in (None, True) else str(start))
    trainer.accelerator.wait_for_everyone()
    return {
        "trained": model.trained,
        "weights": model.weight.tolist(),
        "evaluated": evaluated,
        "updates": trainer.state.global_step,
        "epoch": trainer.state.epoch,
        "handed": loader.stats()["batches"],
    }


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.5, **sizes)
    return LlamaForCausalLM(config)


def flat_losses(folder):
    """Return each document's summed loss: alone, in its flat batch, and there with a cache."""
    model, found = llama().eval(), {"alone": [], "flat": [], "cached": [], "batches": []}
    for batch in feedline.load(specs_in(folder)["flat"], rank=0, world_size=1):
        bounds, labels = batch["cu_seq_lens_q"].tolist(), batch["labels"][0, 1:]
        for name, use_cache in (("cached", True), ("flat", False)):
            output = model(**batch, use_cache=use_cache)
            losses = torch.nn.functional.cross_entropy(
                output.logits[0, :-1], labels, reduction="none"
            )
            found[name] += [losses[a:b].sum().item() for a, b in itertools.pairwise(bounds)]
        alone = []
        for a, b in itertools.pairwise(bounds):
            tokens = batch["input_ids"][:, a:b]
            alone.append(model(tokens, labels=tokens).loss.item() * (b - a - 1))
        found["alone"] += alone
        found["batches"].append([output.loss.item(), sum(alone) / (bounds[-1] - len(alone))])
    return found


def language_model(folder, start=None):
    args = arguments(
        folder / "llama", max_steps=6, save_steps=2, save_strategy="no" if start else "steps"
    )
    loader, model = feedline.load(specs_in(folder)["flat"]), llama()
    trainer = Trainer(model, args, train_dataset=loader)
    trainer.train(start)
    trainer.accelerator.wait_for_everyone()
    loss = trainer.evaluate(feedline.load(specs_in(folder)["flat"], ["runner.uneven=pad"]))
    return {"weights": model.lm_head.weight.tolist(), "loss": loss["eval_loss"]}


def accelerated_lanes(folder, start=None):
    """Like `trained_lanes`, it has six batches in an update on any number of ranks."""
    loader, trained, model = feedline.load(specs_in(folder)["lanes"]), [], Probe()
    accelerator = Accelerator(gradient_accumulation_steps=6 // loader.world_size)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    accelerator.register_for_checkpointing(Gathered(loader))
    if start:
        accelerator.load_state(start)
        accelerator.step = 0  # Its count of batches was for the other number of ranks.
    for _ in range(loader.epoch, 2):
        for batch in loader:
            trained.append(ids(batch))
            step(accelerator, model, optimizer, batch)
            if len(trained) == 9 and not start:
                accelerator.save_state(folder / "accelerate-lanes")
    return {"trained": trained, "weights": model.module.weight.tolist()}


def trained_lanes(folder, start=None, then=None, **options):
    loader, model = feedline.load(specs_in(folder)["lanes"]), Model()
    options |= {"gradient_accumulation_steps": 6 // loader.world_size, "num_train_epochs": 2}
    saving = {"save_strategy": "no"} if start or then else {"save_steps": 3}
    args = arguments(folder / "lanes", lr_scheduler_type="constant", **options, **saving)
    trainer = Trainer(model, args, train_dataset=loader)
    trainer.train(start and str(start))
    if then and trainer.is_world_process_zero():
        then(trainer)
    trainer.accelerator.wait_for_everyone()
    return {"trained": model.trained, "weights": model.weight.tolist()}


def lanes_on_two_ranks(folder):
    found = {"accelerate": accelerated_lanes(folder), "trainer": trained_lanes(folder)}
    trained_lanes(folder, then=lambda done: (done.save_model(), done.save_state()), max_steps=2)
    return found | {"jit": refusal(lambda: trained_lanes(folder, enable_jit_checkpoint=True))}


def two_ranks(folder):
    found = {"accelerate": {"unbroken": accelerated(folder)}}
    found["twice"] = [wrapped_twice(folder, dispatch) for dispatch in (False, True)]
    for path in sorted((folder / "accelerate").iterdir()):
        found["accelerate"][path.name] = accelerated(folder, path)
    for case in CASES:
        found[case] = {"unbroken": train(folder, case)}
        for path in sorted((folder / case).iterdir()):
            updates = path.name.removeprefix("checkpoint-")
            if case != "steps" or updates in ("2", "5", "8", "11", "16"):
                found[case][updates] = train(folder, case, path)
    found["latest"] = train(folder, "endless", True, max_steps=11)
    start, edit = folder / "steps" / "checkpoint-2", ["stages.s2.budget=25"]
    found["edited"] = train(folder, "steps", start, edit, True, num_train_epochs=1)
    found["not allowed"] = refusal(lambda: train(folder, "steps", start, edit))
    args, spec = arguments(folder / "refused"), specs_in(folder)["sized"]
    whole, split = feedline.load(spec, rank=0, world_size=1), feedline.load(spec)
    found["unsplit"] = refusal(Trainer(Model(), args, train_dataset=whole).train)
    found["stock"] = refusal(transformers.Trainer(Model(), args, train_dataset=split).train)
    args = arguments(folder / "again", num_train_epochs=1, save_strategy="no")
    trainer = Trainer(Model(), args, train_dataset=loaded(folder, "sized", "s2"))
    trainer.train_dataset.seek(8)
    trainer.train()
    trainer.train()
    found["again"] = trainer.model.trained
    found["llama"] = [
        language_model(folder),
        language_model(folder, f"{folder}/llama/checkpoint-2"),
    ]
    return {**found, "losses": flat_losses(folder), "lanes": lanes_on_two_ranks(folder)}


class Split(Trainer):
    """Counts its ranks as under tensor parallelism, which needs GPUs."""

    def get_tp_size(self):
        return 2


def four_ranks(folder):
    args, evaluated = arguments(folder / "split", max_steps=2, save_strategy="no"), []
    spec, rank = specs_in(folder)["sized"], args.process_index
    wrong = feedline.load(spec, rank=rank % 2 if rank in (1, 2) else 1 - rank // 2, world_size=2)
    trainer = Split(
        Model(),
        args,
        train_dataset=loaded(folder, "sized", "s2", rank=rank // 2, world_size=2),
        compute_metrics=lambda found: evaluated.extend(found.predictions[:, 0].tolist()) or {},
    )
    trainer.train()
    trainer.evaluate(loaded(folder, "sized", "val", rank=rank // 2, world_size=2))
    refused = refusal(Split(Model(), args, train_dataset=wrong).train)
    return {"trained": trainer.model.trained, "evaluated": evaluated, "wrong": refused}


def three_ranks(folder):
    lanes = {
        "accelerate": accelerated_lanes(folder, folder / "accelerate-lanes"),
        "trainer": trained_lanes(folder, folder / "lanes" / "checkpoint-3"),
        "afterwards": trained_lanes(folder, folder / "lanes"),
    }
    return {**train(folder, "steps", folder / "steps" / "checkpoint-2"), "lanes": lanes}
