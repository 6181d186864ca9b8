"""A run, on every rank: set up, resume, train, save, and sample."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import transformers

import twinshard
from twinshard.api import start_ranks
from twinshard.checkpoint import SaveHandle, on_first_rank
from twinshard.comm.launchers import STOP_SIGNALS
from twinshard.data.corpus import digest
from twinshard.errors import TwinshardError
from twinshard.launch import check_num_ranks
from twinshard.train.config import TrainConfig
from twinshard.train.folder import RunFolder, default_out
from twinshard.train.logs import Display, plot_loss, say
from twinshard.train.meter import StepMeter, measure_peak_flops
from twinshard.train.model import build_model, find_model, resolve
from twinshard.train.sample import sample
from twinshard.train.setup import DataSplit, set_up
from twinshard.train.step import batch_loss, make_optimizer, set_hyperparameters, validation_loss
from twinshard.tuning.models import flops_per_token


def train(config: TrainConfig) -> int:
    """The body of `twinshard.train.train`."""
    device = start_ranks(timedelta(seconds=config.timeout) if config.timeout else None)
    num_ranks = dist.get_world_size()
    check_num_ranks(config.ranks, num_ranks)
    if dist.get_rank():
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    spec = find_model(config)
    folder = RunFolder(Path(config.out or default_out(config)))
    config = resolve(dataclasses.replace(config, out=str(folder.path)), spec, device=device, num_ranks=num_ranks)
    try:
        config, token_folders, step = on_first_rank(set_up, config, spec, folder)
        model = build_model(config, spec)
        run = TrainingLoop(config, model, DataSplit(config, *token_folders), folder, device)
        num_trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        say(f"Training {num_trained:,} parameters on {num_ranks} {device.type.upper()} ranks, into {folder.path}")
        run.resume(step)
        stop_signal = run.train() if run.step != config.steps else 0
        if stop_signal:
            say(f"Stopped, and saved {folder.checkpoint(run.step)}. The same command resumes the run.")
            return 128 + stop_signal
        on_first_rank(folder.prune, config.keep)
        on_first_rank(lambda: plot_loss((line for line, _ in folder.read_metrics()), folder.path / "loss.png"))
        if config.lora_rank:
            twinshard.save_pretrained(model, folder.path / "adapter", tokenizer=spec.tokenizer)
        say(f"Finished: {folder.checkpoint(run.step)}, {folder.metrics.name} and loss.png")
        if config.sample_tokens:
            say(f"Sample:\n{sample(model, spec.tokenizer, config, device)}")
        return 0
    finally:
        folder.unlock()


class TrainingLoop:
    """Owns the optimizer, the position in the data and the save in flight, on one rank. All ranks call it alike.

    The step and the position in the data determine all that is random, so a checkpoint holds no generator's state.
    """

    def __init__(
        self, config: TrainConfig, model: Any, data: DataSplit, folder: RunFolder, device: torch.device
    ) -> None:
        assert config.steps and config.seq_len and config.batch_size and config.dtype
        self.config, self.model, self.data, self.folder, self.device = config, model, data, folder, device
        self.num_steps, self.batch_size = config.steps, config.batch_size
        self.num_step_tokens = config.batch_size * config.seq_len
        self.optimizer = make_optimizer(model, config)
        self.step = self.position = 0
        self.saving: SaveHandle | None = None
        peak_flops = 1e12 * (config.peak_tflops or 0) or measure_peak_flops(device, getattr(torch, config.dtype))
        flops = flops_per_token(model, config.seq_len) * self.num_step_tokens
        self.meter = StepMeter(model, device, flops_per_step=flops, peak_flops=peak_flops)

    def resume(self, step: int) -> None:
        if step:
            try:
                extra = twinshard.load(self.folder.checkpoint(step), self.model, self.optimizer)
            except TwinshardError as error:
                if "is damaged" not in str(error):  # A rank that died or ran out of memory is no fault of the files.
                    raise
                remedy = f"To resume from an earlier step, move {self.folder.checkpoint(step)} away."
                raise TwinshardError(f"{error}\n{remedy}") from None
            self.step, self.position = extra["step"], extra["position"]
            say(f"Resuming after step {self.step} of {self.num_steps}")
        on_first_rank(self.folder.rewind_metrics, self.step)

    def train(self) -> int:
        """Take the remaining steps, and end with a checkpoint. Return the signal that cut them short, or 0."""
        config, stop_signal = self.config, 0
        tensorboard = self.folder.path / "tensorboard" if config.tensorboard else None
        shown = Display(self.step, self.num_steps, tensorboard) if dist.get_rank() == 0 else contextlib.nullcontext()
        with _caught_signals() as caught, shown as display:
            while self.step < self.num_steps and not stop_signal:
                record = self.take_step()
                if self.is_due(config.validate_every) and self.data.validation_rows:
                    record["validation_loss"] = self.validate()
                # A signal may reach one rank only, and a save ends on each at its own time. All must act alike.
                is_writing = self.saving is not None and not self.saving.done()
                flags = torch.tensor([max(caught, default=0), is_writing], device=self.device)
                dist.all_reduce(flags, dist.ReduceOp.MAX)
                stop_signal, is_writing = flags.tolist()
                must_save = bool(stop_signal) or self.is_due(config.save_every)
                if display:  # The log is written first, so that no checkpoint is ahead of it.
                    self.folder.append_metrics(record, durable=must_save)
                if must_save:
                    self.save()
                # Finish the save before showing anything, because the terminal may have hung up.
                if stop_signal or not (is_writing or must_save):
                    self.finish_saving()
                if display:
                    display.show(record)
            self.finish_saving()
        return stop_signal if self.step < self.num_steps else 0

    def is_due(self, every: int) -> bool:
        return self.step == self.num_steps or (every > 0 and self.step % every == 0)

    def take_step(self) -> dict[str, Any]:
        config, step = self.config, self.step + 1
        self.meter.start()
        torch.manual_seed(int(digest([config.seed, step, dist.get_rank()]), 16))
        rows = [self.data.order[position] for position in range(self.position, self.position + self.batch_size)]
        loss, num_tokens = batch_loss(self.model, self.data.training, rows, config, self.device)
        grad_norm = float(torch.nn.utils.clip_grad_norm_(self.model.parameters(), config.clip or math.inf))
        if not math.isfinite(float(loss) + grad_norm):
            self.fail_diverged(f"step {step} has a loss of {float(loss):.4g} and a gradient norm of {grad_norm:.4g}")
        set_hyperparameters(self.optimizer, config, step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step, self.position = step, self.position + self.batch_size
        return {
            "step": step,
            "loss": float(loss),
            "lr": self.optimizer.param_groups[0]["lr"],
            "grad_norm": grad_norm,
            "num_tokens": int(num_tokens),
            "epoch": round(self.position / self.data.order.num_training_rows, 4),
            **self.meter.read(self.num_step_tokens),
        }

    def validate(self) -> float:
        loss = validation_loss(self.model, self.data.validation, self.data.validation_rows, self.config, self.device)
        if not math.isfinite(loss):
            self.fail_diverged(f"the validation loss after step {self.step} is {loss}")
        return loss

    def save(self) -> None:
        if not math.isfinite(float(torch.nn.utils.get_total_norm([p.detach() for p in self.model.parameters()]))):
            self.fail_diverged(f"the weights have overflowed in step {self.step}")
        self.finish_saving()
        extra = {"step": self.step, "position": self.position}
        path = self.folder.checkpoint(self.step)
        self.saving = twinshard.save(path, self.model, self.optimizer, extra=extra, wait=False)

    def finish_saving(self, *, prune: bool = True) -> None:
        saving, self.saving = self.saving, None
        if saving:
            saving.wait()
            if prune:
                on_first_rank(self.folder.prune, self.config.keep)

    def fail_diverged(self, problem: str) -> NoReturn:
        """Stop without saving, and leave as the last checkpoint one whose weights have trained."""
        self.finish_saving(prune=False)
        saved = on_first_rank(self.folder.saved_steps)
        if len(saved) > 1 and saved[-1] == self.step:
            on_first_rank(self.folder.set_aside, saved.pop())
        left = f"The last good checkpoint is {self.folder.checkpoint(saved[-1])}" if saved else "Nothing was saved"
        raise TwinshardError(f"training diverged: {problem}. {left}. Try again with a lower --lr and --allow-changes.")


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    # Under nohup, SIGHUP is ignored, and stays so.
    numbers = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, frame: caught.append(number)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
