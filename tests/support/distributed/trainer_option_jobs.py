"""The Hugging Face Trainer's options, models and callbacks that could repeat or skip batches."""

import signal
import warnings

import torch
import transformers
from support.distributed.hugging_face_jobs import Model, arguments, llama, loaded, refusal
from support.distributed.launcher import specs_in

import feedline
from feedline.integrations.transformers import Trainer

HOOKS = (
    *("on_step_begin", "on_substep_end", "on_pre_optimizer_step"),
    *("on_optimizer_step", "on_step_end"),
)


def trainer_for(folder, name, model=None, kind=Trainer, loader=None, **options):
    options = {"max_steps": 5, "gradient_accumulation_steps": 2, "save_strategy": "no", **options}
    loader = loader or loaded(folder, "sized", "s2")
    return kind(model or Model(), arguments(folder / name, **options), train_dataset=loader)


def at_third_update(trainer, hook, action):
    def call(self, args, state, control, **others):
        if len(trainer.model.trained) == {"on_step_begin": 4, "on_substep_end": 5}.get(hook, 6):
            action(control)

    trainer.add_callback(type("Callback", (transformers.TrainerCallback,), {hook: call}))


def saves(folder):
    """Save in each hook of the third update, and return what a resume then trains on."""

    def resumed(name, hook, action, **options):
        first = trainer_for(folder, name, **options)
        at_third_update(first, hook, lambda control: action(first, control))
        first.train()
        rest = trainer_for(folder, name, max_steps=6)
        rest.train(True)
        return rest.model.trained

    def save(trainer, control):
        trainer._save_checkpoint(trainer.model, None)

    def preempt(trainer, control):
        # What SIGTERM does, once its three seconds of grace are over.
        signal.getsignal(signal.SIGTERM).__self__._enable_checkpoint()

    def stop(trainer, control):
        control.should_training_stop = True

    found = {hook: resumed(hook, hook, save) for hook in HOOKS}
    for hook in ("on_substep_end", "on_optimizer_step"):
        found[f"SIGTERM {hook}"] = resumed(f"jit-{hook}", hook, preempt, enable_jit_checkpoint=True)
    found["stopped"] = resumed("stopped", "on_substep_end", stop, save_strategy="epoch")

    first = trainer_for(folder, "by-hand", max_steps=3, save_strategy="steps", save_steps=2)
    at_third_update(first, "on_step_end", lambda _: (first.save_model(), first.save_state()))
    first.train()
    for name in ("by hand", "by hand, afterwards"):
        rest = trainer_for(folder, "by-hand")
        rest.train(str(folder / "by-hand"))
        found[name] = rest.model.trained
        first.save_state()
    return found


class Short(Model):
    """Runs out of memory once."""

    def __init__(self, at):
        super().__init__()
        self.at = at

    def forward(self, *args, **kwargs):
        if len(self.trained) == self.at:
            self.at = None
            raise RuntimeError("CUDA out of memory.")
        return super().forward(*args, **kwargs)


def retries(folder):
    early, late = (
        trainer_for(folder, "oom", Short(at), auto_find_batch_size=True) for at in (0, 4)
    )
    early.train()
    by_hand = trainer_for(folder, "oom", Short(0))
    assert refusal(by_hand.train)
    by_hand.train()
    looked = trainer_for(folder, "looked", max_steps=-1, num_train_epochs=1)
    next(iter(looked.train_dataset))
    looked.train()
    runs = {"early": early, "by hand": by_hand, "looked": looked}
    return {"late": refusal(late.train)} | {name: each.model.trained for name, each in runs.items()}


class Strict(Model):
    def forward(self, input_ids, labels=None, attention_mask=None):
        return super().forward(input_ids, labels)


class Weighing(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.flags = inputs["is_filler"].tolist()
        return super().compute_loss(model, inputs, *args, **kwargs)


def filler(folder):
    found, padded = {}, ["runner.uneven=pad"]
    loader = loaded(folder, "sized", "s2", padded)
    trainer = trainer_for(folder, "strict", Strict(), Weighing, loader)
    trainer.train()
    found["trained"], found["flags"] = trainer.model.trained, trainer.flags
    found["predicted"] = trainer.predict(loaded(folder, "sized", "val")).predictions.tolist()

    def note(given):
        found["inputs"] = given.inputs[:, :1].tolist(), given.predictions.tolist()
        return {}

    spec = specs_in(folder)["skipping"]
    trainer = trainer_for(folder, "strict", Strict(), include_for_metrics=["inputs"])
    trainer.compute_metrics = note
    trainer.evaluate(feedline.load(spec))
    return found | {"hooks": len(trainer.model._forward_pre_hooks)}


def gpt2():
    torch.manual_seed(0)
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1, **still)
    return transformers.GPT2LMHeadModel(config)


def bart():
    """Its loss does not shift."""
    torch.manual_seed(0)
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=64, dropout=0.0, init_std=0.5, **sizes)
    model = transformers.BartForCausalLM(config)
    model.accepts_loss_kwargs = False  # It takes the mean of each batch.
    return model


def shifts(folder):
    """Return the loss of an update and of an evaluation, and the same worked out by hand."""
    spec, found = specs_in(folder)["shifted"], {}
    for make in (llama, gpt2, bart):
        model, losses = make(), []
        for batch in feedline.load(spec):
            logits = model(batch["input_ids"]).logits.flatten(0, 1)
            losses.append(torch.nn.functional.cross_entropy(logits, batch["labels"].flatten()))
        loader = feedline.load(spec)
        trainer = trainer_for(folder, "shift", model, loader=loader, max_steps=1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            evaluated = trainer.evaluate(loader)["eval_loss"]
            loader.set_epoch(0)
            given = [evaluated, trainer.train().training_loss]
        told = any("shifted-labels" in str(each.message) for each in caught)
        found[make.__name__] = given, torch.stack(losses).mean().item(), told
    return found


class Sequenced(Trainer):
    def get_sp_size(self):
        return 2


def refusals(folder):
    shifted, flat = (feedline.load(specs_in(folder)[name]) for name in ("shifted", "flat"))
    smoothed = trainer_for(folder, "no", llama(), loader=shifted, label_smoothing_factor=0.1)
    shared = trainer_for(folder, "no")
    at_third_update(shared, "on_step_end", lambda _: shared.evaluate(shared.train_dataset))
    parallel = trainer_for(folder, "no", llama(), loader=flat)
    parallel.args._n_gpu = 2
    sequenced = trainer_for(folder, "no", kind=Sequenced)
    cases = {"smoothed": smoothed, "shared": shared, "parallel": parallel, "sequenced": sequenced}
    return {name: refusal(each.train) for name, each in cases.items()}


def one_process(folder):
    return {job.__name__: job(folder) for job in (saves, retries, filler, shifts, refusals)}
