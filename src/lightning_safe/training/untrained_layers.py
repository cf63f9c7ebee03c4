"""Finds layers that are never trained, and the line at which a layer's output is cut from the graph."""

import ast
import linecache
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from lightning_safe.core import graphs, scoped, tensors, torch_internals
from lightning_safe.core.builtin import BuiltinCheck, TrainingCheck, is_power_of_two, next_power_of_two
from lightning_safe.core.facts import BuiltinRun, LearningFacts
from lightning_safe.core.frames import stack, user_line
from lightning_safe.core.torch_internals import is_sensitive_to_mode
from lightning_safe.errors.model import inspect_model
from lightning_safe.findings import Finding, listed
from lightning_safe.training.observer import Marks, Observer
from lightning_safe.training.patience import FEWEST_BATCHES, is_conclusive, is_overdue

# Below this share of an optimizer's weights, a layer without gradients is a spare head, such as BERT's pooler.
SMALLEST_SHARE = 0.02
# An epoch's first step is looked at in the first few epochs, and later if so many batches have passed.
FIRST_EPOCHS, BATCHES_PER_LOOK = 8, 100
_CUTS = ("detach", "data", "tensor", "new_tensor")
_STEPS = ("training_step", "_call_impl")
_MOST_NODES = 50_000


class _Suspect(NamedTuple):
    """A parameter, known by its id so that it can be freed, and its checksum at a count of batches."""

    id: int
    checksum: Tensor
    since: int


class UntrainedLayers(TrainingCheck):
    """Warns of layers that get gradients but are in no optimizer, and of layers that are cut off from the loss."""

    name = "untrained-layers"
    needs = (LearningFacts, *torch_internals.MODE_SENSITIVE_NAMES, *torch_internals.FUNCTION_MODE_NAMES)

    def __init__(self, run: BuiltinRun) -> None:
        super().__init__(run)
        # By name: those with a gradient and no optimizer, and those with an optimizer and no gradient.
        self._orphans: dict[str, _Suspect] = {}
        self._idle: dict[str, _Suspect] = {}
        # By name, the ids of those that have had both. Their stage may be over, but they have been trained.
        self._trained: dict[str, int] = {}
        # The ids of the orphans that a step's backward pass has reached. Any other gradient may be left over.
        self._reached: set[int] = set()
        self._hooks: list[RemovableHandle] = []
        self._arrived: set[int] = set()
        self._observer: Cuts | None = None
        self._cuts: set[Cut] | None = None
        self._looked_at = -1
        self._is_due = True

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return run.layout != "sharded" and run.device.type != "xla" and not run.is_smoke_test

    @property
    def _batches(self) -> int:
        return self.run.progress.batches

    def on_epoch_start(self) -> None:
        if (epochs := self.run.progress.epochs) == 1 and self.run.position().step:
            self._cuts = set()  # An earlier stage may have trained what is idle in a resumed run.
        self._is_due |= epochs <= FIRST_EPOCHS or self._batches >= self._looked_at + BATCHES_PER_LOOK
        if self._is_due:
            self.wake()

    def before_training_step(self, args: Sequence[Any]) -> None:
        """Observes one step, and only from the moment that an idle layer runs in it."""
        if self._is_due and self.run.clears_gradients_itself:  # The step may call a bare `backward`.
            self._await_gradients()
        if self._idle and self._cuts is None and self._batches >= FEWEST_BATCHES:
            model, idle = self.run.model, {suspect.id: name for name, suspect in self._idle.items()}
            layers = {
                id(layer)
                for layer in Module.modules(model)
                if any(id(w) in idle for w in Module.parameters(layer, False))
            }
            self._observer = Cuts(model, idle)
            self._cuts = self._observer.feeding
            self._observer.start(layers)

    def before_backward(self, loss: Tensor) -> None:
        if self._observer is not None:
            self._stop_observing()
        if self._is_due:
            self._await_gradients()

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._is_due:
            return
        self._stop_observing()
        self._reached |= self._arrived
        self._looked_at, held = self._batches, _ids(self.run.optimizers())
        own = {id(weight): weight.numel() for weight in tensors.held_by([optimizer]) if tensors.is_plain(weight)}
        idle = {}
        for name, weight in self._untrained().items() if held else ():
            if weight.grad is None:
                if id(weight) in own:
                    idle[name] = weight
            elif id(weight) in held:
                self._trained[name] = id(weight)
                self._idle.pop(name, None)
            else:
                self._suspect(self._orphans, name, weight)
        if sum(map(Tensor.numel, idle.values())) > SMALLEST_SHARE * sum(own.values()):
            for name, weight in idle.items():
                self._suspect(self._idle, name, weight)

    def on_batch_end(self) -> None:
        if self._observer is not None or self._hooks:
            self.close()
        count = self._batches
        if self._is_due and self._looked_at == count - 1:  # A new orphan needs one more look.
            self._is_due = any(suspect.since == self._looked_at for suspect in self._orphans.values())
        self._is_due |= is_power_of_two(count)
        if count % 1024 == 0:
            since = max((suspect.since for suspect in (self._orphans | self._idle).values()), default=count)
            if is_overdue(self.run, count - since):
                self._judge()
        if not self._is_due and not (self._idle and self._cuts is None):
            self.sleep(until=min(next_power_of_two(count), count - count % 1024 + 1024))

    def on_success(self) -> None:
        if is_conclusive(self.run, self._batches):
            self._judge()

    def on_failure(self) -> None:
        self.close()

    def close(self) -> None:
        self._stop_observing()
        while self._hooks:
            self._hooks.pop().remove()
        self._arrived.clear()

    def _await_gradients(self) -> None:
        """Hooks the orphans. That tells a new gradient from an old, clipped or zeroed one; its values do not."""
        if not self._hooks and (unsure := {suspect.id for suspect in self._orphans.values()} - self._reached):
            self._hooks = [
                weight.register_post_accumulate_grad_hook(lambda weight: self._arrived.add(id(weight)))
                for weight in self._untrained().values()
                if id(weight) in unsure and weight.is_leaf
            ]

    def _stop_observing(self) -> None:
        if self._observer is not None and self._observer.stop():
            self._observer = None

    def _suspect(self, suspects: dict[str, _Suspect], name: str, weight: Tensor) -> None:
        if name not in suspects or suspects[name].id != id(weight):
            suspects[name] = _Suspect(id(weight), tensors.checksum(weight), self._batches)

    def _untrained(self) -> dict[str, Tensor]:
        """Returns the parameters that are meant to be trained, and have not been seen to be.

        A layer in eval mode is meant to stay as it is. Lightning's finetuning callbacks leave BatchNorm unfrozen.
        """
        return {
            name: weight
            for path, module in self.run.model.named_modules()
            if module.training and not is_sensitive_to_mode(module)
            for name, weight in module.named_parameters(path, recurse=False)
            if weight.requires_grad and self._trained.get(name) != id(weight) and tensors.is_plain(weight)
        }

    def _judge(self) -> None:
        """Warns of the suspects that have not changed. Each parameter is judged once."""
        orphans, idle, self._orphans, self._idle = self._orphans, self._idle, {}, {}
        weights = self._untrained() if orphans or idle else {}
        if names := self._unchanged(orphans, weights):
            lost = self._reached and self._reached - _ids(tensors.all_optimizers())
            if names := [name for name in names if orphans[name].id in lost]:
                self.run.report.warn(self._not_in_optimizer(names, self._batches - orphans[names[0]].since))
        for cut in sorted(self._cuts or (), key=lambda cut: cut.place):
            names = self._unchanged({name: idle[name] for name in idle if name in cut.behind}, weights)
            if names and not cut.may_be_meant():
                self.run.report.warn(_no_gradient(names, self._batches - idle[names[0]].since, cut))
        self._trained |= {name: suspect.id for name, suspect in (orphans | idle).items()}

    def _unchanged(self, suspects: dict[str, _Suspect], weights: dict[str, Tensor]) -> list[str]:
        """Returns the suspects, or none if any has changed, since the user's own code then looks after them."""
        now = dict(self.run.model.named_parameters(remove_duplicate=False)) if suspects else {}
        kept = {name: suspect for name, suspect in suspects.items() if id(now.get(name)) == suspect.id}
        if any(tensors.has_changed(now[name], suspect.checksum) for name, suspect in kept.items()):
            return []
        return [name for name in kept if name in weights and self._batches >= kept[name].since + FEWEST_BATCHES]

    def _not_in_optimizer(self, names: list[str], batches: int) -> Finding:
        gone = len(_ids(self.run.optimizers()) - set(map(id, Module.parameters(self.run.model))))
        if gone:
            fix = "replace layers before the optimizer is made: in __init__, setup or configure_model."
        else:
            fix = "pass them to an optimizer in configure_optimizers, or freeze them with .requires_grad_(False)."
        return Finding(
            "not-in-optimizer",
            f"{listed(names, most=4)}: given gradients, but in no optimizer, and so not trained in {batches} batches.",
            evidence="confirmed: their values have not changed."
            + f" The optimizer holds {gone} parameter(s) that the model does not have." * bool(gone),
            fix=fix,
        )


def _no_gradient(names: list[str], batches: int, cut: "Cut") -> Finding:
    reason = "The layer's output is cut from the graph before the next layer gets it."
    fix = "remove the .detach(), .data or torch.tensor(...) at this line"
    if cut.is_checkpoint:
        reason = "It runs under reentrant activation checkpointing, which builds no graph if no input needs a gradient."
        fix = "pass use_reentrant=False to checkpoint, or call enable_input_require_grads() on a Hugging Face model"
    return Finding(
        "no-gradient",
        f"{listed(names, most=4)}: in the optimizer, but given no gradient in {batches} batches. {reason}",
        where=cut.place,
        evidence="confirmed by watching a step, and the weights have not changed.",
        fix=f"{fix}. If the layer is meant to be frozen, call .requires_grad_(False) on it.",
    )


def _ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return set(map(id, tensors.held_by(optimizers)))


class Cut(NamedTuple):
    """A call that dropped a graph, with the names of the weights in that graph and the user's calls that led to it."""

    place: str
    behind: frozenset[str]
    calls: tuple[tuple[CodeType, int], ...]
    is_checkpoint: bool = False

    def may_be_meant(self) -> bool:
        """Tells whether it is under a condition, and so may be an option, or a stage that this run did not get past."""
        return any(_is_conditional(code, number) for code, number in self.calls)


class Cuts(Observer):
    """Follows what is computed from each cut that has one of the ``idle`` weights, given by id, behind it.

    Attributes:
        feeding: The cuts whose result has gone into a trained layer, which a backward pass has then gone through. Any
            other result is a target, or is logged.
    """

    def __init__(self, model: Module, idle: Mapping[int, str]) -> None:
        super().__init__(model)
        self.feeding: set[Cut] = set()
        self._idle = idle
        self._marks = Marks()
        self._nodes_left = _MOST_NODES

    def start(self, at_layers: Container[int] | None = None) -> None:
        super().start(at_layers)
        if self._first_layers:
            self._hooks.enter_context(scoped.wrapped(CheckpointFunction, "apply", self._checkpoint))

    def _checkpoint(self, apply: Callable[..., Any], *args: Any) -> Any:
        """Notes the idle layers in a block whose reentrant checkpoint has no input that needs a gradient."""
        has_graph = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        if has_graph or not (torch.is_grad_enabled() and self._is_own_call()):
            return apply(*args)
        layers: list[Module] = []
        with register_module_forward_pre_hook(lambda layer, _: layers.append(layer)):
            result = apply(*args)
        names = (self._idle.get(id(weight)) for layer in layers for weight in Module.parameters(layer, recurse=False))
        self.feeding.add(Cut(self.here(), frozenset(filter(None, names)), (), is_checkpoint=True))
        return result

    def see(self, name: str, inputs: list[Tensor], results: list[Tensor]) -> None:
        if not torch.is_grad_enabled():
            return
        cuts = {cut for tensor in inputs for cut in self._marks.get(tensor) or ()}
        if name in _CUTS and inputs and inputs[-1].dim() and (cut := self._cut(inputs[-1])):
            cuts.add(cut)
        if not cuts:
            return
        if any(type(w) is Parameter and w.requires_grad and w.dim() > 1 and id(w) not in self._idle for w in inputs):
            self._await_backward(results[0].grad_fn, cuts)
        for result in results:
            if type(result) is Tensor and result.is_floating_point() and result.dim():
                self._marks.put(result, cuts)

    def _await_backward(self, node: Any, cuts: set[Cut]) -> None:
        if graphs.operation(node) == "View":  # A later change in place takes a view's own node out of the graph.
            [node] = graphs.children(node)
        if node is not None:
            node.register_prehook(lambda _: self.feeding.update(cuts))

    def _cut(self, tensor: Tensor) -> Cut | None:
        nodes = list(islice(graphs.nodes(tensor.grad_fn), self._nodes_left))
        self._nodes_left -= len(nodes)
        weights = (id(getattr(node, "variable", None)) for node in nodes)
        if not (behind := frozenset(self._idle[weight] for weight in weights if weight in self._idle)):
            return None
        if (line := user_line(lines := stack())) is None or line.installed:
            return None
        # The calls beyond the step, or beyond the model's call, lead to the loop.
        step = max((n for n, line in enumerate(lines) if line.function in _STEPS), default=len(lines))
        own = [line for line in lines[: step + 1] if not (line.in_framework or line.installed)]
        return Cut(self.place(lines), behind, tuple((line.frame.f_code, line.number) for line in own))


def _is_conditional(code: CodeType, number: int) -> bool:
    """Tells whether a line is in a branch, or after one that returns. True where the source cannot be read."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return True
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp | ast.Match) and code.co_firstlineno <= node.lineno <= number:
            returns = any(isinstance(part, ast.Return) for part in ast.walk(node))
            if returns or number <= (node.end_lineno or 0):
                return True
    return not tree.body


class ModelStructure(BuiltinCheck):
    """Warns of layers in a plain list or dict, and of `nn.DataParallel` inside the model."""

    name = "model-structure"
    fit_only = True

    def before_setup(self) -> None:
        self.run.report.warn_from_leader(*inspect_model(self.run.model, with_metrics=False))
